/** Reads what files.sh says of a sandbox's files. Paths begin with "./", and have a character for each byte. */
import { fieldsOf } from '../workspace/paths';

const RECORD = /^(\t?)(\w) (\d+) (i\d+) (\d+) \d+ (\d+):\d+ \S+ \S+ (\.\/.+)$/s;
/** What an archive spends on an entry, besides its content. */
const HEADER_BYTES = 1536;

export interface FileRecord {
  isNew: boolean;
  /** As find's %y. */
  type: string;
  links: number;
  inode: string;
  kib: number;
  uid: string;
  path: string;
}

export function recordsIn(bytes: Buffer): FileRecord[] {
  return fieldsOf(bytes).flatMap((field) => {
    const [, tab, type = '', links, inode = '', kib, uid = '', path] =
      RECORD.exec(field.toString('latin1')) ?? [];
    if (path === undefined || /\/\.{0,2}(\/|$)/.test(path)) return [];
    return { isNew: tab !== '', type, links: Number(links), inode, kib: Number(kib), uid, path };
  });
}

const parentOf = (path: string): string => path.slice(0, path.lastIndexOf('/'));

/** What has gone, or has become a folder or ceased to be one. Only the topmost: the way to the rest may be a link by now. */
export function removedPaths(records: FileRecord[]): string[] {
  const isFolder = new Map(records.flatMap(({ isNew, type, path }) => (isNew ? [[path, type === 'd']] : [])));
  const gone = new Set(
    records.flatMap(({ isNew, type, path }) => (isNew || isFolder.get(path) === (type === 'd') ? [] : path)),
  );
  return [...gone].filter((path) => !gone.has(parentOf(path)));
}

/** With their folders, whose times unpacking would change. */
export function pathsToPack(written: FileRecord[]): string[] {
  const paths = new Set(written.flatMap(({ path }) => [parentOf(path), path]));
  paths.delete('.');
  return [...paths].sort();
}

/** The inodes with names beyond these, as when a folder with one of them was renamed. An archive links only what it holds. */
export function partlyNamed(written: FileRecord[]): string[] {
  const missing = new Map<string, number>();
  for (const { type, inode, links } of written)
    if (type !== 'd' && links > 1) missing.set(inode, (missing.get(inode) ?? links) - 1);
  return [...missing].flatMap(([inode, count]) => (count > 0 ? inode : []));
}

/** Somewhat more than an archive of small files takes, since they fill whole blocks on a disk. */
export function estimatedBytes(written: FileRecord[]): number {
  const kibOf = new Map(written.map(({ inode, kib }) => [inode, kib]));
  return [...kibOf.values()].reduce((sum, kib) => sum + 1024 * kib, HEADER_BYTES * written.length);
}

/** Those of a new sandbox's `fresh` paths that the first one's set-up did not make, given the `names` in its folders. */
export function strangers(fresh: FileRecord[], names: Buffer, spared: string[]): string[] {
  const known = new Set(fieldsOf(names).map((name) => name.toString('latin1')));
  return fresh
    .map(({ path }) => path)
    .filter((path) => known.has(`${parentOf(path)}/`) && !known.has(path))
    .filter((path) => !spared.some((each) => `${each}/`.startsWith(`${path}/`)));
}
