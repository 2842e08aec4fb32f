/** An artifact's archive comes from a sandbox that the policy controls, and is unpacked beside the tests. */
import { posix } from 'node:path';
import type { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { extract, pack } from 'tar-stream';

export const MAX_ARTIFACT_BYTES = 256 * 2 ** 20;
/** An entry takes up this much in an archive, even if it is empty. */
const HEADER_BYTES = 512;
/** Linux allows 4,096 for a whole path, which leaves room for the folder that it is unpacked in. */
const MAX_PATH_BYTES = 3000;

/** The archive is at fault, not the connection that it came by. */
export class BadArchive extends Error {}

export class TooLarge extends BadArchive {
  constructor() {
    super(`it is larger than ${MAX_ARTIFACT_BYTES / 2 ** 20} MiB`);
  }
}

/** As tar's --exclude: a pattern may match from any folder on, and its wildcards match slashes too. */
function excluder(patterns: string[]): (path: string) => boolean {
  const source = (pattern: string): string =>
    pattern.replace(/\[!?\w[\w-]*\]|[^\w/]/g, (part) => {
      if (part.length > 1) return part.replace('!', '^');
      return { '*': '.*', '?': '.' }[part] ?? `\\${part}`;
    });
  const rules = patterns.map((pattern) => new RegExp(`(^|/)${source(pattern)}$`, 's'));
  return (path) => rules.some((rule) => rule.test(`./${path}`));
}

/** `..` may only lead, since after another link it could climb from anywhere. */
function staysInside(target: string, depth: number): boolean {
  const parts = target.split('/').filter((part) => part !== '' && part !== '.');
  const climbs = parts.lastIndexOf('..') + 1;
  return !target.startsWith('/') && climbs <= depth && parts.slice(0, climbs).every((part) => part === '..');
}

/** An absolute link into the artifact `at` stays inside it once it is relative. */
function relativeTo(at: string, parts: string[], target: string): string {
  if (parts.length === 0 || !`${target}/`.startsWith(`${at}/`)) return target;
  return posix.relative(posix.join(at, ...parts.slice(0, -1)), target) || '.';
}

/** The path below the archive's one top entry, whatever that is called. */
const below = (name: string): string[] => name.replace(/\/+$/, '').split('/').slice(1);

/**
 * Writes the archive of the file or folder `at` again, with `root` as its top entry. It keeps only files, folders and the
 * links that stay inside, so unpacking it can neither write nor point anywhere else. Null if nothing is left.
 */
export async function cleanArchive(
  source: Readable,
  { at, root, exclude }: { at: string; root: string; exclude: string[] },
): Promise<{ bytes: Buffer; type: 'file' | 'directory' } | null> {
  const isExcluded = excluder(exclude);
  const kept = new Map<string, string>();
  const [entries, cleaned] = [extract(), pack()];
  let size = 0;
  let broken: unknown;
  source.on('error', (error) => entries.destroy((broken = error))).pipe(entries);
  try {
    for await (const entry of entries) {
      const { type, mode, mtime } = entry.header;
      const parts = below(entry.header.name);
      // Null, whatever its type says, for all but links.
      const linkname = relativeTo(at, parts, entry.header.linkname || '/');
      const path = parts.join('/');
      const isPlaced =
        !kept.has(path) &&
        parts.every((part) => !['', '.', '..'].includes(part)) &&
        (path === '' || (kept.get(parts.slice(0, -1).join('/')) === 'directory' && !isExcluded(path)));
      const twin = below(linkname).join('/');
      const isSafe =
        ['file', 'directory'].includes(type) ||
        (type === 'symlink' && staysInside(linkname, parts.length - 1)) ||
        (type === 'link' && kept.get(twin) === 'file');
      if (!isPlaced || !isSafe) {
        entry.resume();
        continue;
      }
      if (Buffer.byteLength(path) > MAX_PATH_BYTES)
        throw new BadArchive(`a path in it is longer than ${MAX_PATH_BYTES} bytes`);
      if ((size += HEADER_BYTES + entry.header.size) > MAX_ARTIFACT_BYTES) throw new TooLarge();
      kept.set(path, type);
      const header = { name: [root, ...parts].join('/'), type, mode: mode & 0o777, mtime };
      if (type === 'file') cleaned.entry(header, await buffer(entry));
      else {
        cleaned.entry(
          type === 'directory'
            ? header
            : { ...header, linkname: type === 'link' ? `${root}/${twin}` : linkname },
        );
        entry.resume();
      }
    }
  } catch (error) {
    throw broken || error instanceof BadArchive
      ? error
      : new BadArchive('its archive is damaged', { cause: error });
  } finally {
    source.destroy();
  }
  if (!kept.has('')) return null;
  cleaned.finalize();
  return { bytes: await buffer(cleaned), type: kept.get('') === 'file' ? 'file' : 'directory' };
}
