import { execFile } from 'node:child_process';
import { accessSync, constants, statSync } from 'node:fs';
import { delimiter, resolve } from 'node:path';
import { promisify } from 'node:util';

/** The path of the first of these programs that is on PATH. */
export function findProgram(...names: string[]): string | undefined {
  const dirs = (process.env.PATH ?? '').split(delimiter).filter(Boolean);
  return names.flatMap((name) => dirs.map((dir) => resolve(dir, name))).find(isExecutable);
}

export function mayAccess(mode: number): (path: string) => boolean {
  return (path) => {
    try {
      accessSync(path, mode);
      return true;
    } catch {
      return false;
    }
  };
}

export const isExecutable = (path: string): boolean =>
  mayAccess(constants.X_OK)(path) && statSync(path).isFile();

/** Runs a program on the host and returns its output. If it fails, the error is the end of what it said. */
export async function runProgram(
  [program = '', ...args]: string[],
  options: { signal?: AbortSignal; env?: NodeJS.ProcessEnv } = {},
): Promise<string> {
  try {
    return (await promisify(execFile)(program, args, { maxBuffer: 2 ** 26, ...options })).stdout;
  } catch (error) {
    options.signal?.throwIfAborted();
    const said = (error as { stderr?: string }).stderr?.trim().slice(-1000);
    throw said ? new Error(said, { cause: error }) : error;
  }
}
