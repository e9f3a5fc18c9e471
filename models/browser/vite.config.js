export default {
  base: "./",
  build: { reportCompressedSize: false },
  worker: { format: "es" },
  preview: { host: "127.0.0.1", port: 8000 },
};
