const CLASSIFY = ["/v1/classify", "post"];
const described = fetch("openapi.json").then((response) => response.json());

// The example can name a served classifier only once there is a key to list them with.
async function nameAClassifier(system, key) {
  const response = await fetch("v1/classifiers", { headers: { Authorization: `Bearer ${key}` } });
  if (!response.ok) return;
  const [name] = Object.keys((await response.json()).classifiers);
  const spec = structuredClone(await described);
  const operation = spec.paths[CLASSIFY[0]].post;
  const { example } = operation.requestBody.content["application/json"];
  if (name === undefined) {
    operation.description = `**This server has no classifiers yet.** ${operation.description}`;
  } else {
    const [placeholder] = example.classifiers.splice(0, 1, name);
    const typed = system.oas3Selectors.requestBodyValue(...CLASSIFY);
    const value = typed?.replace(JSON.stringify(placeholder), () => JSON.stringify(name));
    if (value) system.oas3Actions.setRequestBodyValue({ value, pathMethod: CLASSIFY });
  }
  system.specActions.updateSpec(JSON.stringify(spec));
  system.specActions.requestResolvedSubtree(["paths", ...CLASSIFY]);
}

const authorize = (original, system) => (given) => {
  original(given);
  nameAClassifier(system, given.key.value);
};

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  validatorUrl: null, // Else Swagger UI would send this server's address to an outside validator.
  tryItOutEnabled: true,
  plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize } } } })],
});
