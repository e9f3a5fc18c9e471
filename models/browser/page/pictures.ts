/** Turns files and drawings into square pictures on white. */

export const PAD_SIDE = 512;
export const PICTURE_SIDE = 128;
export const PEN_WIDTH = 16;

const LARGEST_FILE = 50e6;

export function surface(side: number): OffscreenCanvasRenderingContext2D {
  const context = new OffscreenCanvas(side, side).getContext("2d", { willReadFrequently: true });
  return Object.assign(context as OffscreenCanvasRenderingContext2D, { imageSmoothingQuality: "high" });
}

export function toCanvas(image: ImageData): OffscreenCanvas {
  const context = surface(image.width);
  context.putImageData(image, 0, 0);
  return context.canvas;
}

/** The whole of an image, in the middle of a square. */
export function toPicture(source: ImageBitmap | HTMLCanvasElement | OffscreenCanvas, side = PICTURE_SIDE): ImageData {
  const context = surface(side);
  const scaled = (length: number) => Math.ceil((length * side) / Math.max(source.width, source.height));
  const [width, height] = [scaled(source.width), scaled(source.height)];
  const [left, top] = [(side - width) >> 1, (side - height) >> 1];
  context.drawImage(source, left, top, width, height);
  const drawn = context.getImageData(left, top, width, height);
  if (isPaleCutout(drawn)) {
    drawn.data.set(drawn.data.map((value, at) => (at % 4 === 3 ? value : 255 - value)));
    context.putImageData(drawn, left, top);
  }
  Object.assign(context, { globalCompositeOperation: "destination-over", fillStyle: "white" });
  context.fillRect(0, 0, side, side);
  return context.getImageData(0, 0, side, side);
}

/** A shape on a transparent ground that was made for a dark page. On white, only its negative shows. */
function isPaleCutout({ data }: ImageData): boolean {
  let [covered, pale] = [0, 0];
  for (let at = 0; at < data.length; at += 4) {
    const [red = 0, green = 0, blue = 0, alpha = 0] = [data[at], data[at + 1], data[at + 2], data[at + 3]];
    covered += alpha / 255;
    if (Math.min(red, green, blue) > 215) pale += alpha / 255;
  }
  return pale > covered / 2 && (covered < (0.95 * data.length) / 4 || (pale === covered && pale < data.length / 4));
}

export async function readPicture(file: File, side = PICTURE_SIDE): Promise<ImageData> {
  if (file.size > LARGEST_FILE) throw new Error(`“${file.name}” is larger than ${LARGEST_FILE / 1e6} MB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`“${file.name}” is not an image that this browser can read.`);
  });
  const picture = toPicture(bitmap, side);
  bitmap.close();
  if (isBlank(picture)) throw new Error(`“${file.name}” is blank.`);
  return picture;
}

export function isBlank({ data }: ImageData): boolean {
  return data.every((value) => value === 255);
}
