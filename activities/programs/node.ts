/** The worker's own Node, with the loader and libraries that it needs, so that the relay starts in any Linux image. */
import { constants, existsSync, statSync } from 'node:fs';
import { chmod, copyFile, mkdir, rename, rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { digestOf } from '../../core/digest';
import { temporaryBeside } from '../../system/files';
import { runProgram } from '../../system/programs';
import { SharedWork } from '../../system/shared-work';
import { variable } from '../../system/variable';
import { sh } from '../sandbox/shell';
import type { Shelf } from './shelf';

/** No name or argument holds "node", so a policy that ends its own servers with pkill spares the relay. */
const [LOADER, BINARY] = ['relay-loader', 'relay-engine'];

const packing = new SharedWork<void>();
const nodePath = (): string => variable('TRIALFLOW_RELAY_NODE') ?? process.execPath;

/** Where this host keeps the copy. */
export function nodeDir(shelf: Shelf): string {
  const { size, mtimeMs } = statSync(nodePath());
  return join(shelf.files, `relay-${digestOf([nodePath(), size, mtimeMs]).slice(0, 12)}`);
}

async function pack(dir: string): Promise<void> {
  const draft = temporaryBeside(dir);
  const copy = async (from: string, name: string): Promise<void> => {
    await copyFile(from, join(draft, name), constants.COPYFILE_FICLONE);
    await chmod(join(draft, name), 0o755);
  };
  await mkdir(draft, { recursive: true });
  try {
    await chmod(draft, 0o755);
    await copy(nodePath(), BINARY);
    for (const [, name, path = ''] of (await runProgram(['ldd', nodePath()])).matchAll(
      /^\s*(?:(\S+) => )?(\/.+) \(0x/gm,
    ))
      await copy(path, /^ld[-\d]/.test(basename(path)) ? LOADER : basename(name ?? path));
    await rename(draft, dir);
  } catch (error) {
    // Another process was quicker.
    if (!existsSync(dir)) throw error;
  } finally {
    await rm(draft, { recursive: true, force: true });
  }
}

export async function ensureNode(dir: string, signal: AbortSignal): Promise<void> {
  if (!existsSync(dir)) await packing.join(dir, signal, () => pack(dir));
}

/** The words that start it, where a sandbox has the copy at `dir`. */
export const nodeCommand = (dir: string): string =>
  sh`${dir}/${LOADER} --library-path ${dir} ${dir}/${BINARY}`;
