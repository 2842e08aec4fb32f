import { randomBytes } from 'node:crypto';
import { mkdirSync, realpathSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { z } from 'zod';
import { InputError, messageOf } from '../core/errors';
import { readJson, writeOnce } from './files';
import { variable } from './variable';

const identitySchema = z.object({ version: z.literal(1), host_id: z.string() });

export function defaultDataDir(): string {
  return (
    variable('TRIALFLOW_DATA_DIR') ??
    join(variable('XDG_STATE_HOME') ?? join(homedir(), '.local', 'state'), 'trialflow')
  );
}

export interface DataDir {
  path: string;
  /** All processes on one data directory are one host. */
  hostId: string;
}

export function openDataDir(path: string): DataDir {
  try {
    mkdirSync(path, { recursive: true, mode: 0o700 });
    const file = join(path, 'host.json');
    writeOnce(file, JSON.stringify({ version: 1, host_id: randomBytes(4).toString('hex') }));
    return { path: realpathSync(path), hostId: identitySchema.parse(readJson(file, identitySchema)).host_id };
  } catch (error) {
    throw new InputError(
      `Cannot use ${path} as the data directory: ${messageOf(error)}. Choose another with --data-dir.`,
    );
  }
}
