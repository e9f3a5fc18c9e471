// The plain CNN and the MLP in other libraries. They use SGD, whose update costs less than our side's AdamW.

const CLASSES = 10;
const RATE = 0.01;
const FILTERS = [3, 32, 64, 128];

const denseSizes = (isCnn) => (isCnn ? [2048, CLASSES] : [784, 256, CLASSES]);
const pairs = (sizes) => sizes.slice(1).map((size, at) => [sizes[at], size]);

/** Its WebAssembly back end has no gradient for a convolution's filters, so a CNN runs in plain JavaScript. */
export async function tfjs({ input, labels }) {
  const [tf, isCnn] = [await import("@tensorflow/tfjs"), input.dims.length === 4];
  tf.enableProdMode();
  (await import("@tensorflow/tfjs-backend-wasm")).setThreadsCount(1);
  await tf.setBackend(isCnn ? "cpu" : "wasm");
  const x = isCnn ? tf.tensor(input.data, input.dims).transpose([0, 2, 3, 1]) : tf.tensor(input.data, input.dims);
  const blocks = FILTERS.slice(1).flatMap((filters) => [
    tf.layers.conv2d({ filters, kernelSize: 3, padding: "same", activation: "relu" }),
    tf.layers.maxPooling2d({ poolSize: 2 }),
  ]);
  const dense = pairs(denseSizes(isCnn)).map(([, units]) =>
    tf.layers.dense({ units, activation: units === CLASSES ? "linear" : "relu" }),
  );
  const start = tf.layers.inputLayer({ inputShape: x.shape.slice(1) });
  const model = tf.sequential({ layers: [start, ...(isCnn ? [...blocks, tf.layers.flatten()] : []), ...dense] });
  const [y, optimizer] = [tf.oneHot(labels.data, CLASSES), tf.train.sgd(RATE)];
  const loss = () => tf.losses.softmaxCrossEntropy(y, model.apply(x));
  return () => tf.tidy(() => optimizer.minimize(loss, true).dataSync()[0]);
}

export async function jaxJs({ input, labels }) {
  const { defaultDevice, init, jit, lax, nn, numpy: np, tree, valueAndGrad } = await import("@jax-js/jax");
  await init("wasm");
  defaultDevice("wasm");
  const isCnn = input.dims.length === 4;
  const drawn = (...shape) => {
    const length = shape.reduce((a, b) => a * b);
    return np.array(Float32Array.from({ length }, () => 0.1 * (Math.random() - 0.5)), { shape });
  };
  let weights = {
    blocks: isCnn ? pairs(FILTERS).map(([from, to]) => [drawn(to, from, 3, 3), drawn(to, 1, 1)]) : [],
    dense: pairs(denseSizes(isCnn)).map(([from, to]) => [drawn(from, to), drawn(to)]),
  };
  const x = np.array(input.data, { shape: input.dims });
  const y = nn.oneHot(np.array(Int32Array.from(labels.data)), CLASSES);
  const loss = ({ blocks, dense }, h, answers) => {
    for (const [w, b] of blocks) {
      h = lax.reduceWindow(nn.relu(lax.conv(h, w, [1, 1], "SAME").add(b)), np.max, [2, 2], [2, 2]);
    }
    h = h.reshape([input.dims[0], -1]);
    for (const [at, [w, b]] of dense.entries()) h = np.dot(at ? nn.relu(h) : h, w).add(b);
    return nn.logSoftmax(h).mul(answers).sum().div(-input.dims[0]);
  };
  const step = jit((old, ...batch) => {
    const [value, gradients] = valueAndGrad(loss)(tree.ref(old), ...batch);
    return [value, tree.map((w, g) => w.sub(g.mul(RATE)), old, gradients)];
  });
  return async () => {
    const [value, next] = step(weights, x.ref, y.ref);
    weights = next;
    return (await value.data())[0];
  };
}
