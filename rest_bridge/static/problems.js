// A failed call in the page's own words. A Problem's place is a question's id, "state", or null.

export class Problem extends Error {
  constructor(message, place = null) {
    super(message);
    this.place = place;
  }
}

// Posts or gets JSON. Any failure is thrown as a Problem. `ids` is the questions that were sent.
export async function call(url, options, ids = []) {
  let response, text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Problem(`The server at ${location.host} cannot be reached. Has it stopped?`);
  }
  const reply = parsed(text);
  if (response.ok && reply) return reply;
  if (!reply?.detail) {
    throw new Problem(`${response.status}: a proxy, not the scorer, answered. Is the scorer running behind it?`);
  }
  throw Array.isArray(reply.detail) ? aboutAField(reply.detail[0], ids) : aboutTheCall(response.status, reply.detail, ids);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function aboutAField({ loc: [, field, key, part], msg, type }, ids) {
  if (field === "state") return new Problem(type === "max_tokens_exceeded" ? `The text is too long: ${msg}.` : sentence(msg), "state");
  const place = field === "classifiers" ? ids[key] : key;
  if (type === "max_tokens_exceeded") return new Problem(`This is too long with the text: ${msg}.`, place);
  if (type === "too_long" && part === "criteria") return new Problem("A scale can have at most 10 levels.", place);
  return new Problem(sentence(/^(has|is|asks|needs) /.test(msg) ? `This ${msg}` : msg), place);
}

function aboutTheCall(status, { message }, ids) {
  if (status === 401) return new Problem("The server does not accept this API key.");
  const [, index, rest] = message.match(/^classifiers\[(\d+)\]: (.*)/s) ?? [];
  return rest ? new Problem(sentence(rest), ids[index]) : new Problem(`${status}: ${sentence(message)}`);
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
