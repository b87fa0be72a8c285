// Reads a few tags from the first directory of a TIFF or BigTIFF file, without loading the file.

const TAG_NAMES = new Map([
  [262, "photometric"],
  [277, "bandCount"],
  [339, "sampleFormat"],
]);

/** @param {Blob} file @param {number} offset @param {number} length */
const readBytes = async (file, offset, length) => new DataView(await file.slice(offset, offset + length).arrayBuffer());

/**
 * Returns whether a raster has one band of values (and perhaps a mask) instead of colours, and whether that band is
 * floating point. Returns null if `file` is not a TIFF.
 * @param {Blob} file
 */
export async function inspectTiff(file) {
  /** @type {Record<string, number>} */
  const tags = { bandCount: 1 };
  try {
    const header = await readBytes(file, 0, 16);
    const littleEndian = header.getUint16(0) === 0x4949;
    const version = header.getUint16(2, littleEndian);
    if (version !== 42 && version !== 43) return null;
    const isBig = version === 43;
    const [countBytes, entryBytes, valueOffset] = isBig ? [8, 20, 12] : [2, 12, 8];
    const offset = isBig ? Number(header.getBigUint64(8, littleEndian)) : header.getUint32(4, littleEndian);
    const directory = await readBytes(file, offset, 1 << 16);
    const count = isBig ? Number(directory.getBigUint64(0, littleEndian)) : directory.getUint16(0, littleEndian);
    for (let at = countBytes; at < countBytes + count * entryBytes; at += entryBytes) {
      const name = TAG_NAMES.get(directory.getUint16(at, littleEndian));
      if (name) tags[name] = directory.getUint16(at + valueOffset, littleEndian); // inline for up to two bands
    }
  } catch {
    return null; // truncated or unreadable, which the service reports on submission
  }
  const isSingleBand = tags.bandCount < 3 && tags.photometric !== 3; // 3 is a colour palette
  return { isSingleBand, isFloat: isSingleBand && tags.sampleFormat === 3 };
}
