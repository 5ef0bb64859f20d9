"""Images in prompts, through the engine, against transformers."""

import numpy as np
import pytest
from PIL import Image

from llamaloom import DiskCache, Engine, Llama
from llamaloom.errors import ContextOverflowError, InputError, LlamaloomWarning, UnsupportedError
from tests.checkpoints import relative_error
from tests.models import PATHS, with_one_weight_changed
from tests.vision.checkpoints import A_FEW, FAMILIES
from tests.vision.pictures import data_url, noise, png, question

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def rows_of(engine, messages, **options):
    """The answer, and the logits that each of its tokens came from."""
    rows = []
    watch = {"logits_processor": lambda _, row: rows.append(row.copy()) or row}
    return engine.chat(messages, **GREEDY | watch | options), np.array(rows)


def reference(seeing, messages, images, answer):
    """transformers' tokens of the prompt, and its logits along the answer."""
    import torch

    text = seeing.processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = dict(seeing.processor(text=[text], images=[images], return_tensors="pt"))
    prompt = inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([prompt + answer[:-1]])
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer) - 1))
    if seeing.model.config.model_type == "gemma4_unified":
        # Unlike these masks for generation, its forward pass looks ahead in every layer.
        embeddings = seeing.model.get_input_embeddings()(inputs["input_ids"])
        inputs["attention_mask"] = seeing.model.create_masks_for_generate(
            seeing.model.config,
            embeddings,
            None,
            None,
            None,
            mm_token_type_ids=inputs["mm_token_type_ids"],
        )
    with torch.no_grad():
        return prompt, seeing.model(**inputs).logits[0, len(prompt) - 1 :].numpy()


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("family", "path"),
    [(family, "own kernels") for family in FAMILIES]
    + [(family, path) for family in A_FEW for path in ("ggml flash", "ggml plain")]
    + [("gemma4-31b", "ggml flash")],
)
def test_a_chat_with_images_gives_transformers_logits(family, path, seeing):
    pair, images = seeing(family), [noise(61, 43), noise(30, 70, seed=1)]
    messages = [
        {"role": "user", "content": [{"type": "image", "image": images[0]}, text("What is it?")]},
        {"role": "assistant", "content": [text("A fox.")]},
        {"role": "user", "content": [text("And"), {"type": "image", "image": images[1]}]},
    ]
    with pair.engine(n_ubatch=19, **PATHS[path]) as engine:  # So steps end within tiles.
        answer, rows = rows_of(engine, messages)
        tokens = engine.tokenize(messages)
    prompt, expected = reference(pair, messages, images, answer.tokens)
    number = pair.processor.tokenizer.convert_tokens_to_ids
    ours = {number(theirs): number(own) for theirs, own in FAMILIES[family].stand_ins.items()}
    assert tokens == [ours.get(token, token) for token in prompt]
    assert answer.usage.prompt_tokens == len(prompt)
    assert relative_error(rows, expected) < 0.01


@pytest.mark.parametrize("family", A_FEW)
def test_requests_with_and_without_images_run_together(family, seeing, own_products):
    chats = [question(noise(40 + 9 * n, 50, seed=n)) for n in range(4)] + ["Hello", "Hi " * 30]
    with seeing(family).engine(n_ubatch=24, cache_ram=0) as engine:
        alone = [engine.chat(one, logprobs=0, **GREEDY).logprobs for one in chats]
        assert [one.logprobs for one in engine.chat(chats, logprobs=0, **GREEDY)] == alone


@pytest.mark.parametrize("family", A_FEW)
def test_the_cache_tells_images_apart_and_a_follow_up_encodes_nothing(family, seeing):
    first, other = noise(50, 50), noise(50, 50, seed=1)
    with seeing(family).engine() as engine:
        vision_encoder = engine._model.vision_encoder
        answer, rows = rows_of(engine, question(first))
        tiles = vision_encoder.encodings
        different, others = rows_of(engine, question(other))
        assert vision_encoder.encodings == 2 * tiles and relative_error(others, rows) > 0.02
        assert different.usage.cached_tokens < answer.usage.prompt_tokens / 2

        vision_encoder._cache.clear()  # So that only the prefix cache can spare the work.
        more = [*question(first.copy()), answer.message, {"role": "user", "content": "Why?"}]
        assert engine.chat(more, **GREEDY).usage.cached_tokens >= answer.usage.prompt_tokens - 2
        assert vision_encoder.encodings == 2 * tiles
        for system in "Be brief.", "Be kind.":
            engine.chat([{"role": "system", "content": system}, *question(first)], **GREEDY)
        assert vision_encoder.encodings == 3 * tiles


def test_a_prompt_cache_on_disk_tells_images_apart(seeing, tmp_path):
    answers = []
    for seed in 0, 0, 1:
        with seeing("qwen3vl").engine(cache=DiskCache(tmp_path)) as engine:
            answers.append(engine.chat(question(noise(50, 50, seed=seed)), **GREEDY))
    assert answers[1].tokens == answers[0].tokens
    assert answers[1].usage.cached_tokens == answers[1].usage.prompt_tokens - 1
    assert answers[2].usage.cached_tokens < 10
    other = with_one_weight_changed(seeing("qwen3vl").mmproj, tmp_path / "other.gguf")
    with Engine(seeing("qwen3vl").path, mmproj=other, cache=DiskCache(tmp_path)) as engine:
        assert engine.chat(question(noise(50, 50)), **GREEDY).usage.cached_tokens < 10


def test_every_way_to_give_an_image_is_the_same(seeing, tmp_path):
    image, path = noise(40, 30), tmp_path / "a b.png"
    image.save(path)
    url = data_url(image)
    parts = [
        *(image, path, path.read_bytes()),
        *({"type": "image", key: str(path)} for key in ("image", "path", "url")),
        *({"type": "image_url", "image_url": one} for one in (url, {"url": path.as_uri()})),
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
    ]
    with seeing("llava").engine() as engine:
        _, expected = rows_of(engine, "What?", images=image)
        for part in parts:
            _, rows = rows_of(engine, [{"role": "user", "content": [part, text("What?")]}])
            assert relative_error(rows, expected) < 1e-3
        for one in url.partition(",")[2], str(path):
            _, rows = rows_of(engine, [{"role": "user", "content": "What?", "images": [one]}])
            assert relative_error(rows, expected) < 1e-3
        raw = engine.generate("USER: <image>\nWhat? ASSISTANT:", images=[path], **GREEDY)
        assert raw.tokens == engine.chat("What?", images=[image], **GREEDY).tokens


@pytest.mark.parametrize("family", A_FEW)
def test_a_text_cannot_stand_for_an_image(family, seeing):
    with seeing(family).engine() as engine:
        plain = engine.tokenize(question(noise(40, 40), "x"))
        for spelled in (*engine._model.vision_encoder.placeholders, "<__media__>"):
            tokens = engine.tokenize(question(noise(40, 40), spelled))
            controls = engine._model.tokenizer.control_tokens
            assert [t for t in tokens if t in controls] == [t for t in plain if t in controls]
            assert spelled in engine.detokenize(tokens)


def test_a_template_that_knows_no_images_gets_them_too(seeing):
    with seeing("llava").engine(chat_template="chatml") as engine:
        shown = engine.detokenize(engine.tokenize(question(noise(40, 40))), special=True)
    assert f"user\n{'<image>' * 25}\nWhat is this?<|im_end|>" in shown


def test_what_cannot_be_done_with_images_is_refused(seeing, tiny_file):
    image, pair = noise(40, 40), seeing("gemma3")
    with pair.engine(n_ctx=64) as engine:
        with pytest.raises(InputError, match=r"messages\[0\]\['content'\]\[0\] is damaged"):
            engine.chat(question(png(image)[:200]))
        with pytest.raises(ContextOverflowError, match="with any before it"):
            engine.chat("?", images=[image] * 9)
        with pytest.raises(InputError, match="1 images, and the prompt has places for 2"):
            engine.generate("<__media__><__media__>", images=image)
        with pytest.warns(LlamaloomWarning, match="context_shift has no effect"):
            answer = engine.chat("?", images=image, context_shift=True, ignore_eos=True)
        assert answer.usage.prompt_tokens + len(answer.tokens) == 64
        assert len(engine.chat("?", images=Image.new("CMYK", (9, 9)), **GREEDY).tokens) == 6
    with pytest.raises(InputError, match="must run in one step"):
        pair.engine(n_ubatch=8)
    with pytest.raises(InputError, match=r"is not the vision encoder of .* 128 values"):
        Engine(tiny_file, mmproj=pair.mmproj)
    with pytest.raises(InputError, match="rows and columns, which gemma3 lacks"):
        Engine(pair.path, mmproj=seeing("qwen3vl").mmproj)
    with Engine(pair.path) as engine, pytest.raises(UnsupportedError, match="--mmproj"):
        engine.chat("?", images=image)


def test_llama_and_the_drop_in_see(seeing):
    from llamaloom import llama_cpp
    from llamaloom.llama_cpp.llama_chat_format import Llava15ChatHandler, MTMDChatHandler

    pair, image = seeing("llava"), noise(40, 40)
    messages = question({"type": "image_url", "image_url": {"url": data_url(image)}})

    def said(llama):
        with llama:
            reply = llama.create_chat_completion(messages, **GREEDY)
            return reply["choices"][0]["message"]["content"]

    with pair.engine() as engine:
        own = engine.chat(messages, **GREEDY).text
        system = Llava15ChatHandler.DEFAULT_SYSTEM_MESSAGE
        prompt = f"{system}\nUSER: <image>\nWhat is this?\nASSISTANT:"
        classic = engine.generate(prompt, images=image, **GREEDY).text
    assert said(Llama(pair.path, mmproj=pair.mmproj, verbose=False)) == own
    for handler, expected in (Llava15ChatHandler, classic), (MTMDChatHandler, own):
        chat_handler = handler(clip_model_path=str(pair.mmproj))
        assert said(llama_cpp.Llama(pair.path, chat_handler=chat_handler)) == expected


def test_images_on_workers_give_the_cpus_logits(seeing, workers):
    for family in "gemma3", "qwen3vl":
        with seeing(family).engine() as engine:
            _, expected = rows_of(engine, question(noise(50, 40)))
        with seeing(family).engine(rpc=workers, n_ctx=512) as engine:
            assert engine._model.runner.plan.uses_gpus
            _, rows = rows_of(engine, question(noise(50, 40)))
        assert relative_error(rows, expected) < 0.01


@pytest.mark.weights
def test_smolvlm_gives_transformers_answers_on_photographs():
    import skimage.data
    import transformers

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    with Engine(f"{name}:F16") as engine:
        for photo, words in (
            (skimage.data.chelsea(), "What is this?"),
            (skimage.data.coffee(), "Describe this image."),
            (skimage.data.page(), "What does the heading say?"),
        ):
            image = Image.fromarray(photo)
            messages = question({"type": "image", "image": image}, words)
            shown = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=shown, images=[image], return_tensors="pt")
            whole = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0].tolist()
            prompt = engine.tokenize(messages)
            answer = engine.chat(messages, temperature=0, max_tokens=32)
            ending = whole[-1:] * (answer.finish_reason == "stop")
            assert prompt + answer.tokens + ending == whole, answer.text
