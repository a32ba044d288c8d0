// A picture as the model takes it. Each step gives the very pixels that Pillow gives in training.

import { classAnswer } from "./answers.js";
import { eightBit } from "./deep_pictures.js";

// Pillow's resizing weights are fixed-point numbers with this many bits after the point.
const WEIGHT_BITS = 22;

export const pictures = {
  async inputs({ shape, mean, std, value_ranges }, source) {
    const pixels = await pixelsOf(source, shape, value_ranges);
    const channels = shape[2];
    const scaled = (value, channel) =>
      (value / 255 - (mean?.[channel] ?? 0)) / (std?.[channel] ?? 1);
    return [Float32Array.from(pixels, (value, at) => scaled(value, at % channels))];
  },

  answer: classAnswer,
};

// Bytes [height, width, channels], from a file or from anything that a canvas can draw.
export async function pixelsOf(source, [height, width, channels], ranges) {
  const picture = await overWhite(await eightBit(source, ranges));
  const count = picture.width * picture.height;
  let pixels = new Uint8Array(count * channels);
  for (let at = 0; at < count; at++) {
    for (let channel = 0; channel < channels; channel++) {
      pixels[at * channels + channel] =
        channels === 1 ? grey(picture.data, 4 * at) : picture.data[4 * at + channel];
    }
  }
  pixels = resizeAxis(pixels, picture.width, width, channels);
  return resizeAxis(pixels, picture.height, height, width * channels);
}

function grey(rgba, at) {
  return (19595 * rgba[at] + 38470 * rgba[at + 1] + 7471 * rgba[at + 2] + 0x8000) >> 16;
}

async function overWhite(source) {
  const options = { colorSpaceConversion: "none", imageOrientation: "from-image" };
  const bitmap = await createImageBitmap(source, options).catch(() => {
    throw new Error(
      `${source?.name ?? "This"} is not a picture that the browser can read. Use PNG, JPEG or WebP.`,
    );
  });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  return context.getImageData(0, 0, width, height);
}

// [outer, from, inner] to [outer, to, inner]. A canvas's own scaling differs between browsers.
function resizeAxis(pixels, from, to, inner) {
  if (from === to) return pixels;
  const outer = pixels.length / (from * inner);
  const resized = new Uint8Array(outer * to * inner);
  for (let target = 0; target < to; target++) {
    const { first, weights } = triangle(target, from, to);
    for (let row = 0; row < outer; row++) {
      for (let item = 0; item < inner; item++) {
        let sum = 1 << (WEIGHT_BITS - 1);
        for (let tap = 0; tap < weights.length; tap++) {
          sum += weights[tap] * pixels[(row * from + first + tap) * inner + item];
        }
        resized[(row * to + target) * inner + item] = Math.min(sum >> WEIGHT_BITS, 255);
      }
    }
  }
  return resized;
}

// The bilinear filter for one new pixel. It widens when shrinking, so that every old pixel counts.
function triangle(target, from, to) {
  const scale = from / to;
  const reach = Math.max(scale, 1);
  const centre = (target + 0.5) * scale;
  const first = Math.max(Math.trunc(centre - reach + 0.5), 0);
  const end = Math.min(Math.trunc(centre + reach + 0.5), from);
  const heights = Array.from({ length: end - first }, (_, tap) =>
    Math.max(1 - Math.abs((first + tap - centre + 0.5) / reach), 0),
  );
  const total = heights.reduce((a, b) => a + b);
  return { first, weights: heights.map((x) => Math.round((x / total) * 2 ** WEIGHT_BITS)) };
}
