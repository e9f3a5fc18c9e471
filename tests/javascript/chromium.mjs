// Starts the Chromium that CHROMIUM names, with its software WebGPU.
import { createRequire } from "node:module";

const { chromium } = createRequire(new URL("../../models/browser/", import.meta.url))("playwright-core");

export function launch() {
  const webgpu = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];
  return chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-quic", ...webgpu] });
}
