export default {
  base: "./",
  build: { reportCompressedSize: false },
  // Else onnxruntime-web's workers import the page's own script, for a stand-in of `require`, and fail there.
  define: { require: "undefined" },
  worker: { format: "es" },
  preview: { host: "127.0.0.1", port: 8000 },
};
