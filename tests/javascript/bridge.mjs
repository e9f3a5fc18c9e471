// Runs snippets against the package, for the Python tests. Tensors travel as {tensor: type, dims, data}.

export async function runSnippet(scope, code, args) {
  const revive = (_, value) => (value?.tensor ? { dims: value.dims, data: value.data.map(Number) } : value);
  const flatten = (_, value) =>
    value?.dims && value.data ? { tensor: value.type, dims: value.dims, data: Array.from(value.data, String) } : value;
  const names = { ...scope, ...JSON.parse(args, revive) };
  const warnings = [];
  console.warn = (message) => warnings.push(message);
  try {
    const result = await new (async () => {}).constructor(...Object.keys(names), code)(...Object.values(names));
    return JSON.stringify({ result, warnings }, flatten);
  } catch (error) {
    return JSON.stringify({ error: `${error.name}: ${error.message}`, stack: error.stack, warnings });
  }
}
