// Requests to the server, and the keys that they carry. A proxy may answer in its place, with anything or nothing.

// The page is the server's root, wherever a proxy mounts that, and with or without a slash at the end.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");

// A key is stored only once the server has accepted it, and apart from those of other servers behind the same proxy.
class Key {
  constructor(name) {
    this.slot = `${name} ${ROOT}`;
    this.value = this.withStorage((storage) => storage.getItem(this.slot)) ?? null;
  }

  keep() {
    if (this.value) this.withStorage((storage) => storage.setItem(this.slot, this.value));
  }

  forget() {
    this.value = null;
    this.withStorage((storage) => storage.removeItem(this.slot));
  }

  // A browser that blocks cookies has no storage, and the key then lasts until the page is loaded again.
  withStorage(use) {
    try {
      return use(sessionStorage);
    } catch {
      return null;
    }
  }
}

const apiKey = new Key("api key");
const adminKey = new Key("admin key");

// The server's own "no". After any other error, it is not known what the server has heard or done.
class Refusal extends Error {
  // `key` is the one that the request carried.
  constructor({ message, code }, key) {
    super(message);
    Object.assign(this, { code, key });
  }
}

// Returns an answer of the media type `expected`, or throws.
async function ask(path, { body, signal, key = apiKey.value, expected = "application/json" }) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(ROOT + path, { headers, signal, cache: "no-store", redirect: "manual", ...post });
  if (response.ok && response.headers.get("Content-Type")?.startsWith(expected)) return response;
  const reply = await response.json().catch(() => null);
  if (typeof reply?.error?.message === "string") throw new Refusal(reply.error, key);
  const answer = response.type === "opaqueredirect" ? "a redirect" : `HTTP ${response.status}`;
  const advice = response.status < 404 ? "; if it wants you to sign in, reload the page" : "";
  throw new Error(`a proxy answered in the server's place, with ${answer}${advice}`);
}

const isWrongAddress = ({ code }) => code === "origin_not_allowed" || code === "host_not_allowed";

// The end of a sentence, since browsers' own words for a failed request differ and say little.
function causeOf(error) {
  if (isWrongAddress(error)) {
    const remedy = `start it with --allowed-hosts ${location.hostname}, or with --api-key`;
    return `the server does not know this page's address as its own: ${remedy}.`;
  }
  if (error.name === "TimeoutError") return "no answer came in time.";
  if (error.name === "SyntaxError") return "the answer was garbled.";
  if (error.name === "TypeError" || error.name === "AbortError") return "the connection failed.";
  return sentence(error.message);
}
