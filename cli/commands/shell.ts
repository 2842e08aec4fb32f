import { constants } from 'node:os';
import { z } from 'zod';
import { reopen } from '../../activities/phases/reopen';
import { MAIN } from '../../activities/phases/sandboxes';
import { createProvider } from '../../activities/sandbox/providers';
import type { SandboxProvider } from '../../activities/sandbox/sandbox';
import { shellIdOf, shellState } from '../../activities/sandbox/terminal/owner';
import { runAttached, runInteractive, type Seat } from '../../activities/sandbox/terminal/terminal';
import { TaskCache } from '../../activities/task/cache';
import { SnapshotError } from '../../activities/workspace/scripts';
import { codeOf, InputError, messageOf, TrialError } from '../../core/errors';
import { parseTrialId } from '../../core/request';
import { plain } from '../../reports/text';
import { openStore } from '../../store/open';
import { readRemains } from '../../store/remains';
import { parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';
import { nextSignal } from '../session';

const shellSchema = z.object({
  turn: z
    .string()
    .regex(/^\d{1,9}$/, 'must be a whole number, counting from 0')
    .transform(Number)
    .optional(),
});

const note = (message: string): void => console.error(plain(`trialflow: ${message}`));

const exitCodeFor = (signal: NodeJS.Signals): number => 128 + constants.signals[signal];

/** A worker does this too, but there may be none. */
async function removeAbandoned(provider: SandboxProvider): Promise<void> {
  for (const ref of await provider.list())
    if (shellState(ref.trialId) === 'abandoned') await provider.destroy(ref);
}

function use(seat: Seat, argv: string[], name: string): Promise<number> {
  if (argv.length > 0) return runAttached(seat, argv, process);
  if (!process.stdin.isTTY || !process.stdout.isTTY) return runAttached(seat, ['bash', '-s'], process);
  note('This is a new sandbox. Leaving the shell removes it.');
  return runInteractive(seat, process, { prompt: `[${name}] \\W\\$ `, note });
}

export async function main([given, ...argv]: string[], flags: unknown): Promise<number> {
  const { turn } = parseFlags(shellSchema, flags);
  const settings = readSettings(flags, { waiting: false });
  const store = await openStore(settings.trialsDir);
  const remains = await readRemains(store, parseTrialId(given), turn);
  const { pool, dataDir } = settings;
  const provider = createProvider(pool.sandbox, { ...settings, warn: note });
  await provider.check();
  await removeAbandoned(provider).catch((error: unknown) =>
    note(`Cannot remove the sandbox of an earlier shell: ${messageOf(error)}`),
  );
  remains.notes.forEach(note);

  const [id, stop] = [shellIdOf(process.pid), new AbortController()];
  const signalled = nextSignal().finally(() => stop.abort());
  try {
    const taskCache = new TaskCache(store, dataDir);
    const seat = await reopen({ id, store, taskCache, provider, pool, signal: stop.signal, note }, remains);
    return await use(seat, argv, turn === undefined ? remains.id : `${remains.id} turn ${turn}`);
  } catch (error) {
    if (stop.signal.aborted) return exitCodeFor(await signalled);
    if (codeOf(error) === 'EPIPE') return exitCodeFor('SIGPIPE');
    if (error instanceof SnapshotError)
      throw new InputError(plain(`Cannot restore the checkpoint: ${error.message}`));
    throw error instanceof TrialError ? new InputError(plain(error.message)) : error;
  } finally {
    await provider.destroy({ trialId: id, role: MAIN }).finally(() => provider.close());
  }
}
