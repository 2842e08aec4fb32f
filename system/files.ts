import { randomUUID } from 'node:crypto';
import { existsSync, linkSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { open, rename, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Readable } from 'node:stream';
import type { z } from 'zod';
import { codeOf } from '../core/errors';
import { parseIntact, parseStored } from '../core/stored';

const isMissing = (error: unknown): boolean => codeOf(error) === 'ENOENT' || codeOf(error) === 'ENOTDIR';

/** For `.catch`: a file that is not there is null, and any other error stands. */
export function nullIfMissing(error: unknown): null {
  if (isMissing(error)) return null;
  throw error;
}

/** The entries of a folder, if there is one, without the hidden ones that unfinished writes use. */
export function listDir(dir: string): string[] {
  try {
    return readdirSync(dir).filter((name) => !name.startsWith('.'));
  } catch (error) {
    nullIfMissing(error);
    return [];
  }
}

export function readText(path: string): string | null {
  try {
    return readFileSync(path, 'utf8');
  } catch (error) {
    return nullIfMissing(error);
  }
}

export function readJson<S extends z.ZodType>(path: string, schema: S): z.output<S> | null {
  const text = readText(path);
  return text === null ? null : parseStored(schema, text, path);
}

/** The same, but a damaged file is as good as none. */
export function readIntact<S extends z.ZodType>(path: string, schema: S): z.output<S> | null {
  const text = readText(path);
  return text === null ? null : parseIntact(schema, text, path);
}

export const temporaryBeside = (path: string): string => join(dirname(path), `.${randomUUID()}`);

/** Replaces a file in one step, so that a crash leaves the old content or the new. */
export async function writeAtomic(path: string, data: string | Uint8Array | Readable): Promise<void> {
  const temporary = temporaryBeside(path);
  const file = await open(temporary, 'w');
  try {
    await writeFile(file, data);
    await file.datasync();
    await rename(temporary, path);
  } catch (error) {
    await rm(temporary, { force: true });
    throw error;
  } finally {
    await file.close();
  }
}

/** Moves a finished folder into place, unless another process was quicker. */
export async function renameUnlessThere(draft: string, dir: string): Promise<void> {
  await rename(draft, dir).catch((error: unknown) => {
    if (!existsSync(dir)) throw error;
  });
}

/** Creates a file with its whole content, unless it exists. Returns whether this call did. */
export function writeOnce(path: string, data: string): boolean {
  const temporary = temporaryBeside(path);
  try {
    writeFileSync(temporary, data);
    linkSync(temporary, path);
    return true;
  } catch (error) {
    if (codeOf(error) === 'EEXIST') return false;
    throw error;
  } finally {
    rmSync(temporary, { force: true });
  }
}
