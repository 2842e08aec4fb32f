import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { codeOf, InputError } from '../../../../core/errors';
import { listDir, readJson, writeOnce } from '../../../files';
import { isAlive, kill, processStampSchema, stampOf } from '../../../processes';
import { clientEnv } from '../engine';

/** How long an earlier command gets to finish making things. */
const MAKING_MS = 60_000;
const PLUGIN_MISSING = /unknown (command|flag|shorthand flag)|is not a docker command/;
const NO_COMPOSE =
  'The task has a docker-compose.yaml, which needs "docker compose" 2.17 or later on the PATH of the worker. Install the Docker client and its Compose plugin.';

/** Compose ran, and said no. */
export class ComposeError extends Error {}

export interface ComposeCall {
  /** The Compose file that `--file -` reads. */
  input: object;
  env: NodeJS.ProcessEnv;
  signal?: AbortSignal;
  /** Notes the process, before it has its input and so before it can do anything. */
  note?: (pid: number) => void;
}

/** Runs `docker compose`, and returns what it printed. */
export async function compose(args: string[], { input, env, signal, note }: ComposeCall): Promise<string> {
  signal?.throwIfAborted();
  // In a group of its own, since the plugin is a child of the client.
  const child = spawn('docker', ['compose', '--ansi', 'never', ...args], { env, cwd: '/', detached: true });
  await once(child, 'spawn').catch((error: unknown) => {
    throw codeOf(error) === 'ENOENT' ? new InputError(NO_COMPOSE) : error;
  });
  const pid = child.pid ?? NaN;
  const end = (): void => kill(-pid);
  signal?.addEventListener('abort', end);
  try {
    signal?.throwIfAborted();
    note?.(pid);
    child.stdin.on('error', () => undefined).end(JSON.stringify(input));
    const [stdout, stderr] = await Promise.all([
      text(child.stdout),
      text(child.stderr),
      once(child, 'close'),
    ]);
    signal?.throwIfAborted();
    if (child.exitCode === 0) return stdout;
    if (child.exitCode === null) throw new Error(`docker compose was ended by ${child.signalCode}`);
    if (PLUGIN_MISSING.test(stderr)) throw new InputError(NO_COMPOSE);
    // Progress lines are indented.
    const said = stderr.split('\n').filter((line) => /^\S/.test(line) && !line.includes('level=warning'));
    throw new ComposeError((said.join('\n') || stderr).trim().slice(-1000));
  } finally {
    signal?.removeEventListener('abort', end);
    if (child.exitCode === null && child.signalCode === null) end();
  }
}

/**
 * Makes a project's containers, then starts them and waits for their health. Only the second half can be aborted:
 * the engine would finish a create unseen, perhaps after cleanup had looked.
 */
export async function composeUp(dir: string, model: object, signal: AbortSignal): Promise<void> {
  await endEarlierCommands(dir);
  const up = ['--project-directory', dir, '--file', '-', 'up', '--no-recreate', '--no-build'];
  const call = (kind: string): ComposeCall => ({
    input: model,
    env: clientEnv(),
    note: (pid) => void writeOnce(join(dir, `${kind}.${pid}`), JSON.stringify(stampOf(pid))),
  });
  signal.throwIfAborted();
  await compose([...up, '--no-start'], call('making'));
  await compose([...up, '--wait'], { ...call('starting'), signal });
}

/** The commands of a worker that was killed run on, and must not go on behind a retry or cleanup. */
export async function endEarlierCommands(dir: string): Promise<void> {
  for (const name of listDir(dir).filter((each) => /^(making|starting)\./.test(each))) {
    const stamp = readJson(join(dir, name), processStampSchema);
    const killAt = Date.now() + (name.startsWith('making') ? MAKING_MS : 0);
    while (stamp && isAlive(stamp)) {
      if (Date.now() >= killAt) kill(-stamp.pid);
      await sleep(25);
    }
    rmSync(join(dir, name), { force: true });
  }
}
