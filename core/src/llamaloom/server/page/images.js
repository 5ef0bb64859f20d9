// Makes a file into the image that is shown, stored and sent: {id, name, width, height, url}.
// It is encoded once, here, since the server's cache knows an image by its bytes.

import { newId } from "./format.js";

const MAX_PIXELS = 3e6;
const MAX_SIDE = 8192;
// Of a data URL. A longer one is likely a photo, which JPEG suits.
const MAX_PNG = 1 << 20;
const QUALITY = 0.88;

/** SVG counts as text: it is source code, and a browser does not decode it to a bitmap. */
export const isImage = ({ type, name }) =>
  type ? /^image\/(?!svg)/.test(type) : /\.(png|jpe?g|gif|webp|avif|bmp|heic)$/i.test(name);

/** Redrawing turns a photo upright, drops its metadata, and gives a format that the server reads. */
export async function readImage(file) {
  const name = file.name || "image";
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`“${name}” is not an image that this browser can read. Try PNG or JPEG.`);
  });
  const sides = [bitmap.width, bitmap.height];
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (sides[0] * sides[1])), MAX_SIDE / Math.max(...sides));
  const [width, height] = sides.map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  // Models have no transparency, and would see dark lines on black.
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const png = file.type !== "image/jpeg" && canvas.toDataURL("image/png");
  const url = png && png.length <= MAX_PNG ? png : canvas.toDataURL("image/jpeg", QUALITY);
  return { id: newId(), name, width, height, url };
}

/** The `content` of a request's message. */
export function withImages(text, images) {
  if (!images?.length) return text;
  const parts = images.map(({ name, url }) => {
    if (!url) throw new Error(`“${name}” is no longer in the browser's storage. Remove it with Edit.`);
    return { type: "image_url", image_url: { url } };
  });
  return text.trim() ? [...parts, { type: "text", text }] : parts;
}
