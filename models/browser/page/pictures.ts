/** Turns files and drawings into square pictures on white. */

export const PAD_SIDE = 256;
export const PICTURE_SIDE = 64;
export const PEN_WIDTH = 13;

const LARGEST_FILE = 50e6;

export function paper(side: number): OffscreenCanvasRenderingContext2D {
  const context = new OffscreenCanvas(side, side).getContext("2d") as OffscreenCanvasRenderingContext2D;
  context.fillStyle = "white";
  context.fillRect(0, 0, side, side);
  return context;
}

/** The middle square of an image. */
export function toPicture(source: ImageBitmap | HTMLCanvasElement | OffscreenCanvas, side = PICTURE_SIDE): ImageData {
  const context = paper(side);
  const square = Math.min(source.width, source.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(
    source,
    (source.width - square) / 2,
    (source.height - square) / 2,
    square,
    square,
    0,
    0,
    side,
    side,
  );
  return context.getImageData(0, 0, side, side);
}

export async function readPicture(file: File, side = PICTURE_SIDE): Promise<ImageData> {
  if (file.size > LARGEST_FILE) throw new Error(`“${file.name}” is larger than ${LARGEST_FILE / 1e6} MB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`“${file.name}” is not an image that this browser can read.`);
  });
  const picture = toPicture(bitmap, side);
  bitmap.close();
  return picture;
}

export function isBlank({ data }: ImageData): boolean {
  return data.every((value) => value === 255);
}
