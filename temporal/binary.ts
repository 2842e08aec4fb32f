import { mkdir, rename, rm } from 'node:fs/promises';
import { homedir } from 'node:os';
import { join, resolve } from 'node:path';
import { listDir } from '../system/files';
import { withLock } from '../system/lock';
import { findProgram, isExecutable, runProgram } from '../system/programs';
import { variable } from '../system/variable';
import { clip, InputError, messageOf } from '../core/errors';

const cacheDir = (): string => join(variable('XDG_CACHE_HOME') ?? join(homedir(), '.cache'), 'trialflow');
const cachedBinary = (): string => join(cacheDir(), 'temporal');

/** Temporal's CLI, which holds the server: by the setting, on PATH, or in the cache. */
export function findTemporalBinary(): string | undefined {
  const setting = variable('TRIALFLOW_TEMPORAL_BIN');
  if (setting === undefined) return findProgram('temporal') ?? [cachedBinary()].find(isExecutable);
  if (isExecutable(setting)) return resolve(setting);
  throw new InputError(
    `TRIALFLOW_TEMPORAL_BIN=${setting} is not an executable file. Correct it, or unset it.`,
  );
}

async function fromCondaForge(installer: string, dir: string): Promise<string> {
  const args = [
    'create',
    '--yes',
    '--quiet',
    '--prefix',
    dir,
    '--override-channels',
    '--channel',
    'conda-forge',
    'temporalio-cli',
  ];
  await runProgram([installer, ...args], { signal: AbortSignal.timeout(600_000) });
  return join(dir, 'bin', 'temporal');
}

/** The SDK downloads only in order to start a server, so one is started and stopped. */
async function fromSdk(downloadDir: string): Promise<string> {
  const { TestWorkflowEnvironment } = await import('@temporalio/testing');
  await mkdir(downloadDir, { recursive: true });
  const environment = await TestWorkflowEnvironment.createLocal({
    server: { executable: { type: 'cached-download', downloadDir } },
  });
  await environment.teardown();
  const binary = listDir(downloadDir)
    .map((name) => join(downloadDir, name))
    .find(isExecutable);
  if (binary === undefined) throw new Error('it left no executable');
  return binary;
}

export async function ensureTemporalBinary(notify: (message: string) => void): Promise<string> {
  const found = findTemporalBinary();
  if (found !== undefined) return found;
  await mkdir(cacheDir(), { recursive: true });
  return withLock(cachedBinary(), async () => {
    if (isExecutable(cachedBinary())) return cachedBinary();
    const scratch = join(cacheDir(), 'installing');
    const installers = [findProgram('micromamba', 'mamba', 'conda') ?? []].flat();
    const sources = [
      ...installers.map((installer) => ({
        name: 'conda-forge',
        install: () => fromCondaForge(installer, scratch),
      })),
      { name: "the Temporal SDK's download", install: () => fromSdk(scratch) },
    ];
    const failures: string[] = [];
    for (const { name, install } of sources) {
      notify(`Installing Temporal from ${name} into ${cacheDir()}…`);
      await rm(scratch, { recursive: true, force: true });
      try {
        await rename(await install(), cachedBinary());
        return cachedBinary();
      } catch (error) {
        failures.push(`${name}: ${clip(messageOf(error).trim(), 300)}`);
      } finally {
        await rm(scratch, { recursive: true, force: true });
      }
    }
    throw new InputError(
      `Cannot install Temporal (${failures.join('; ')}). Put its CLI, "temporal", on PATH or in TRIALFLOW_TEMPORAL_BIN, or set TEMPORAL_ADDRESS.`,
    );
  });
}
