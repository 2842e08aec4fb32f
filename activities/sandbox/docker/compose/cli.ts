import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { codeOf, InputError } from '../../../../core/errors';
import { listDir, readIntact, writeOnce } from '../../../../system/files';
import { isAlive, kill, processStampSchema, stampRecord } from '../../../../system/processes';
import { clientEnv, runClient, type ClientCall } from '../client';

/** How long an earlier command gets to finish making things. */
const MAKING_MS = 60_000;
const PLUGIN_MISSING = /unknown (command|flag|shorthand flag)|is not a docker command/;
const NO_COMPOSE =
  'The task has a docker-compose.yaml, which needs "docker compose" 2.17 or later on the PATH of the worker. Install the Docker client and its Compose plugin.';

/** Compose ran, and said no. */
export class ComposeError extends Error {}

export interface ComposeCall extends Pick<ClientCall, 'env' | 'signal' | 'note'> {
  /** The Compose file that `--file -` reads. */
  input: object;
}

/** Runs `docker compose`, and returns what it printed. */
export async function compose(args: string[], call: ComposeCall): Promise<string> {
  const { ok, stdout, stderr } = await runClient(['compose', '--ansi', 'never', ...args], {
    ...call,
    input: JSON.stringify(call.input),
  }).catch((error: unknown) => {
    throw codeOf(error) === 'ENOENT' ? new InputError(NO_COMPOSE) : error;
  });
  if (ok) return stdout;
  if (PLUGIN_MISSING.test(stderr)) throw new InputError(NO_COMPOSE);
  // Progress lines are indented.
  const said = stderr.split('\n').filter((line) => /^\S/.test(line) && !line.includes('level=warning'));
  throw new ComposeError((said.join('\n') || stderr).trim().slice(-1000));
}

/**
 * Makes a project's containers, then starts them and waits for their health. Only the second half can be aborted:
 * the engine would finish a create unseen, perhaps after cleanup had looked.
 */
export async function composeUp(
  dir: string,
  model: object,
  signal: AbortSignal,
  beforeStart: () => Promise<void>,
): Promise<void> {
  await endEarlierCommands(dir);
  const up = ['--project-directory', dir, '--file', '-', 'up', '--no-recreate', '--no-build'];
  const call = (kind: string): ComposeCall => ({
    input: model,
    env: clientEnv(),
    note: (pid) => void writeOnce(join(dir, `${kind}.${pid}`), stampRecord(pid)),
  });
  signal.throwIfAborted();
  await compose([...up, '--no-start'], call('making'));
  await beforeStart();
  await compose([...up, '--wait'], { ...call('starting'), signal });
}

/** The commands of a worker that was killed run on, and must not go on behind a retry or cleanup. */
export async function endEarlierCommands(dir: string): Promise<void> {
  for (const name of listDir(dir).filter((each) => /^(making|starting)\./.test(each))) {
    const stamp = readIntact(join(dir, name), processStampSchema);
    const killAt = Date.now() + (name.startsWith('making') ? MAKING_MS : 0);
    while (stamp && isAlive(stamp)) {
      if (Date.now() >= killAt) kill(-stamp.pid);
      await sleep(25);
    }
    rmSync(join(dir, name), { force: true });
  }
}
