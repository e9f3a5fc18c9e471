// Compiles custom_ops to WebAssembly, into dist/wasm. A second run compiles only what has changed.
import { spawnSync } from "node:child_process";
import { cpSync, existsSync, readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";

const here = fileURLToPath(new URL(".", import.meta.url));
const root = join(here, "../../..");
const [build, tools] = [join(root, ".cache/wasm"), join(root, ".cache/emscripten")];
const PACKAGES = ["emscripten=4.0.9", "cmake", "make"];

const answer = (command) => spawnSync(command, { shell: true, encoding: "utf8" }).stdout.trim();
const has = (program) => Boolean(answer(`${program} --version`));

function stop(message) {
  console.error(`onnx-poolgrad: ${message}`);
  process.exit(1);
}

/** Prints to stderr, since `npm pack` gives the package's name on stdout. */
function run(program, ...args) {
  const { status } = spawnSync(program, args, { stdio: ["ignore", 2, 2] });
  if (status !== 0) stop(`${program} failed, so the kernels were not built. To start afresh, delete ${build}`);
}

if (!(Number.parseInt(answer("emcc -dumpversion"), 10) >= 4 && has("cmake"))) {
  if (!existsSync(join(tools, "bin/emcc"))) {
    if (!has("micromamba")) {
      stop(
        "the kernels need Emscripten 4 and CMake to build. Put emcc and cmake on the PATH " +
          "(https://emscripten.org/docs/getting_started), or micromamba, which then installs both.",
      );
    }
    console.error(`Installing Emscripten into ${tools}, which takes 2 GB.`);
    run("micromamba", "create", "--quiet", "--yes", "--prefix", tools, "--channel", "conda-forge", ...PACKAGES);
  }
  process.env.PATH = join(tools, "bin") + delimiter + process.env.PATH;
}

if (!existsSync(join(build, "web/kernels.wasm")))
  console.error("Compiling the kernels, which takes some minutes once.");
if (!existsSync(join(build, "cmake_install.cmake"))) {
  const system = answer("em-config EMSCRIPTEN_ROOT");
  const toolchain = join(system, "cmake/Modules/Platform/Emscripten.cmake");
  const generator = has("ninja") || process.platform === "win32" ? "Ninja" : "Unix Makefiles";
  run("cmake", "--fresh", "-S", join(root, "custom_ops"), "-B", build, "-G", generator, "--toolchain", toolchain);
}
run("cmake", "--build", build, "--parallel", process.env.CMAKE_BUILD_PARALLEL_LEVEL ?? `${availableParallelism()}`);

if (!readFileSync(join(build, "node/kernels.wasm")).equals(readFileSync(join(build, "web/kernels.wasm")))) {
  stop("this Emscripten links another module for Node than for the web; use version 4.0.9");
}
for (const [from, to] of [
  ["web/kernels.wasm", "kernels.wasm"],
  ["web/kernels.js", "kernels.js"],
  ["node/kernels.js", "node/kernels.js"],
]) {
  cpSync(join(build, from), join(here, "dist/wasm", to));
}
