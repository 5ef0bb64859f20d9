"""Model-written prompts, by how much of their answers can be guessed."""

_LETTER = (
    "Dear Ms. Okafor, thank you for you're letter of 12 March. We have look into the delay of your "
    "order, and found that the parcel was sent to our old warehouse in Leeds. A replacement will "
    "leave tomorow morning by courier, at no cost to you. We have also refunded the delivery "
    "charge to the card that you used. Please accept our apologies for the trouble that this has "
    "caused, and do write again if anything else is wrong."
)
_CODE = """def summarize(rows):
    totals = {}
    for row in rows:
        if row["amount"] is None:
            continue
        key = (row["year"], row["region"])
        totals[key] = totals.get(key, 0) + row["amount"]
    best = max(totals, key=totals.get)
    print("Best year and region:", best)
    return sorted(totals.items(), key=lambda item: -item[1])
"""
_RECORD = """{
  "name": "harbour-api",
  "port": 8080,
  "database": {"host": "db.internal", "user": "harbour", "pool_size": 12, "timeout": 30},
  "features": ["search", "export", "audit_log"],
  "logging": {"level": "info", "file": "/var/log/harbour/api.log", "rotate_days": 14}
}"""
_NOTICE = (
    "The library will close for repairs from 3 June to 21 July. Books that fall due in that time "
    "may be kept until 31 July without a fine. Reserved books can be collected from the town hall, "
    "on weekdays between ten and four. The children's reading hour moves to the primary school on "
    "Mill Lane, and the local history group will meet in the church hall. Members can still borrow "
    "audiobooks and magazines through the website."
)
_RECIPE = """1. Heat the oven to 200 degrees and butter a round tin.
2. Rub 120 grams of butter into the flour until it looks like crumbs.
3. Stir in the sugar, two eggs and a pinch of salt.
4. Slice four apples thinly and lay them over the dough.
5. Bake for 35 minutes, until the apples are soft and the edge is brown.
6. Let the cake cool in the tin before you cut it."""

GROUPS = {
    "editing and quoting": [
        f"Correct the spelling and grammar of this letter. Give only the letter.\n\n{_LETTER}",
        f"Rename the variable totals to sums. Give the whole function.\n\n```python\n{_CODE}```",
        f"Change the port to 9090 and the level to debug. Give the whole JSON.\n\n{_RECORD}",
        f"Quote this notice word for word.\n\n{_NOTICE}",
        f"Write these steps again with pears in place of apples.\n\n{_RECIPE}",
    ],
    "code and questions": [
        "Write a Python function that merges two sorted lists, with a docstring.",
        "Write a JavaScript function that counts how often each word occurs in a string.",
        "Write a C function that reverses a linked list.",
        "What is the difference between a process and a thread?",
        "A train travels 180 km in 2.5 hours. What is its average speed? Explain each step.",
        "How does photosynthesis work?",
    ],
    "free prose": [
        "Write a short story about a lighthouse keeper who finds a strange key.",
        "Describe a night market in a city that you invent.",
        "Write a letter from an old gardener to her granddaughter about patience.",
        "Write an essay on why people collect things.",
        "Tell of a storm at sea as the ship's cat saw it.",
    ],
}
