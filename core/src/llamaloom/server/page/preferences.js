// The settings and the API key, in Web Storage.

const VERSION = 1;
// Servers under different path prefixes share an origin, and so its storage.
export const SCOPE = `llamaloom:${new URL(".", location.href).pathname}`;
const SETTINGS = `${SCOPE}:settings`;
const KEY = `${SCOPE}:key`;
const DEFAULTS = { system: "", theme: "system", model: "", sampling: {}, toolsOff: [] };

// What could not be stored still holds until the tab closes.
let unsaved = {};
let tabKey = "";

/** Storage throws when it is full or blocked, even on access to `localStorage` itself. */
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

/** Undefined if what is there is not ours to read, or to overwrite. */
function stored() {
  const saved = attempt(() => JSON.parse(localStorage.getItem(SETTINGS) ?? `{"version":${VERSION}}`));
  const kind = (value) => Object.prototype.toString.call(value);
  const fits = ([name, value]) => !(name in saved) || kind(saved[name]) === kind(value);
  return saved?.version === VERSION && Object.entries(DEFAULTS).every(fits) ? saved : undefined;
}

export function preferences() {
  return { ...DEFAULTS, ...stored(), ...unsaved };
}

/** Returns whether the changes were stored. */
export function prefer(changes) {
  unsaved = { ...unsaved, ...changes };
  const saved = stored();
  if (!saved) return false;
  return attempt(() => {
    localStorage.setItem(SETTINGS, JSON.stringify({ ...saved, ...unsaved }));
    unsaved = {};
    return true;
  }) ?? false;
}

export const rememberedKey = () => attempt(() => localStorage.getItem(KEY));

export function apiKey() {
  return tabKey || attempt(() => sessionStorage.getItem(KEY)) || rememberedKey() || "";
}

/** Only where it is this key: another tab may have remembered a better one. */
export function forgetKey(key) {
  if (tabKey === key) tabKey = "";
  for (const name of ["sessionStorage", "localStorage"]) {
    attempt(() => window[name].getItem(KEY) === key && window[name].removeItem(KEY));
  }
}

export function setApiKey(key, remember) {
  tabKey = key;
  attempt(() => sessionStorage.setItem(KEY, key));
  attempt(() => (remember && key ? localStorage.setItem(KEY, key) : localStorage.removeItem(KEY)));
}
