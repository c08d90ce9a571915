// A call as a request body, and as code to paste. No snippet holds the key.
// A call is {state, isJson, scan, questions}, and a question {id, type, instructions, options:
// [{name, description}]}. A classifier has its name as `instructions`.

// A plain object would move names such as "2" to the front, and merge repeated ones.
class Pairs {
  constructor(pairs) {
    this.pairs = pairs;
  }
}

// JSON as it was typed. Parsed here, it would lose its key order and its large numbers.
class Typed {
  constructor(text) {
    this.text = text;
  }
}

function literal(value, inPython = false) {
  if (value === null) return inPython ? "None" : "null";
  if (value === true) return inPython ? "True" : "true";
  if (value instanceof Typed) return inPython ? `json.loads(${JSON.stringify(value.text)})` : value.text;
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = (item) => literal(item, inPython);
  if (Array.isArray(value)) return `[${value.map(inner).join(", ")}]`;
  const pairs = value instanceof Pairs ? value.pairs : Object.entries(value);
  return `{${pairs.map(([name, item]) => `${inner(name)}: ${inner(item)}`).join(", ")}}`;
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function asSystemOne({ id, type, instructions, options }) {
  const criteria = {
    choice: new Pairs(options.map(({ name, description }) => [name, description])),
    score: options.map(({ name }) => name),
    noul: null,
  }[type];
  return [id, { type, instructions, criteria }];
}

// One request for the written questions, and one for each classifier. Only /v1/classify scans.
export function requests({ state: text, isJson, scan, questions }) {
  const state = isJson ? new Typed(text) : text;
  const request = (path, asked, value) => ({ url: new URL(path, location.href).href, asked, value, body: literal(value) });
  const written = questions.filter(({ type }) => type !== "classifier");
  const named = questions.filter(({ type }) => type === "classifier");
  const scanning = scan ? { scan } : {};
  return [
    request(scan ? "v1/classify" : "v1/systemone", written, { model: "default", state, questions: new Pairs(written.map(asSystemOne)), ...scanning }),
    ...named.map((one) => request("v1/classify", [one], { state, classifiers: [one.instructions], ...scanning })),
  ].filter(({ asked }) => asked.length);
}

function evaluateRequest({ state, isJson, scan, questions }) {
  const content = (text) => (text === null ? null : { text });
  const asked = questions.map(({ id, type, instructions, options }) => {
    if (type === "classifier") return { id, classifier: instructions };
    const described = options.map(({ name, description }) => ({ name, description: content(description) }));
    const kind = {
      choice: { choice: { options: described } },
      score: { score: { levels: options.map(({ name }) => content(name)) } },
      noul: { yes_no: {} },
    }[type];
    return { id, instructions: content(instructions), ...kind };
  });
  return { state: isJson ? { json: state } : content(state), questions: asked, ...(scan && { scan }) };
}

const curl = ({ url, body }) => `curl ${quoted(url)} \\
  -H "Authorization: Bearer $SCORER_API_KEY" -H 'Content-Type: application/json' \\
  -d ${quoted(body)}`;

// A scan waits for the server's own deadline, whose error says what to do.
const python = ({ url, value }) => `body = ${literal(value, true)}
request = urllib.request.Request(${literal(url)}, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request${value.scan ? "" : ", timeout=140"}) as response:
    print(json.dumps(json.load(response), indent=2))`;

export const snippets = {
  curl: (call) => requests(call).map(curl).join("\n"),

  python: (call) => `import json, os, urllib.request

headers = {"Authorization": "Bearer " + os.environ["SCORER_API_KEY"], "Content-Type": "application/json"}
${requests(call).map(python).join("\n")}`,

  grpcurl: (call, grpcPort) => `grpcurl ${location.protocol === "https:" ? "" : "-plaintext "}-H "authorization: Bearer $SCORER_API_KEY" \\
  -d ${quoted(literal(evaluateRequest(call)))} \\
  "\${SCORER_TARGET:-${location.hostname}:${grpcPort}}" scorer_service.v1.ScorerService/Evaluate`,
};
