// A failed call in the page's own words. A Problem's place is a question's id, "state", or null.

export class Problem extends Error {
  constructor(message, place = null) {
    super(message);
    this.place = place;
  }
}

const CHECK_EVERY_MS = 2000;
const QUICK_CALL_MS = 5000;
const PROXY_ADVICE = {
  401: "It wants a sign-in of its own, or does not pass the API key on.",
  403: "It refuses this request, or wants a sign-in of its own.",
  404: "It must pass on every path under /v1/.",
  413: "The text is larger than it allows.",
  429: "It limits requests. Wait, and ask again.",
  504: "It gave up waiting. The scorer may be frozen, or need a longer time limit in the proxy.",
};

// Posts or gets JSON that has the field `expected`. Any failure is thrown as a Problem.
// `ids` is the questions that were sent.
export async function call(url, options, expected, ids = []) {
  let response, text;
  try {
    response = await fetch(url, { ...options, redirect: "manual" });
    text = await response.text();
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Problem(`The server at ${location.host} cannot be reached. Has it stopped?`);
  }
  const reply = parsed(text);
  if (response.ok && reply?.[expected]) return { reply, headers: response.headers };
  const detail = reply?.detail;
  if (detail?.[0]?.loc) throw aboutAField(detail[0], ids);
  if (detail?.error_type && detail.error_type !== "proxy_error") throw aboutTheCall(response.status, detail, ids);
  throw aboutAProxy(response, [detail, reply?.message, reply?.error].find((said) => said && typeof said === "string"));
}

// What a sound server answers at once, or null.
export async function get(url, expected, headers = {}) {
  const late = new AbortController();
  setTimeout(() => late.abort(), QUICK_CALL_MS);
  return call(url, { headers, signal: late.signal }, expected).then(({ reply }) => reply, () => null);
}

// A slow model and a frozen server look alike until the server is asked about its health.
// The wait goes on either way: a server that resumes still answers, and charges for it.
export async function watch(answers, report) {
  const started = performance.now();
  let waiting = true;
  async function check() {
    const healthy = waiting && (await get("health", "model"));
    if (!waiting) return;
    const advice = healthy
      ? "The server is working on it."
      : `The server at ${location.host} does not answer its health check. It may be frozen: look at its log, or restart it.`;
    report(`${Math.round((performance.now() - started) / 1000)} s. ${advice}`, !healthy);
    setTimeout(check, CHECK_EVERY_MS);
  }
  setTimeout(check, CHECK_EVERY_MS);
  return answers.finally(() => (waiting = false));
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function aboutAField({ loc: [, field, key], msg, type }, ids) {
  if (field === "state") return new Problem(type === "max_tokens_exceeded" ? `The text is too long: ${msg}.` : sentence(msg), "state");
  const place = field === "classifiers" ? ids[key] : key;
  if (type === "max_tokens_exceeded") return new Problem(`This is too long with the text: ${msg}.`, place);
  return new Problem(sentence(/^(has|is|asks|needs) /.test(msg) ? `This ${msg}` : msg), place);
}

function aboutTheCall(status, { message }, ids) {
  if (status === 401) return new Problem("The server does not accept this API key.");
  const [, index, rest] = message.match(/^classifiers\[(\d+)\]: (.*)/s) ?? [];
  return rest ? new Problem(sentence(rest), ids[index]) : new Problem(`${status}: ${sentence(message)}`);
}

function aboutAProxy({ type, status, ok }, said) {
  if (type === "opaqueredirect" || ok) return new Problem("A proxy, not the scorer, answered with a page of its own. Reload this page: you may have to sign in again.");
  const quote = said ? ` “${said.slice(0, 200)}”` : "";
  return new Problem(`${status}: a proxy, not the scorer, answered${quote}. ${PROXY_ADVICE[status] ?? "Is the scorer running behind it?"}`);
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
