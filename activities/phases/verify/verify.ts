/** From the policy's work to a verdict. It gathers whatever `blame` asks for, which for most trials is one run of the verifier. */
import { blame, type Canary, type Ruling } from '../../../core/blame';
import { clip, TrialError } from '../../../core/errors';
import { zeroVerdict, type Verdict } from '../../../core/outcome';
import { untilAborted } from '../../../system/shared-work';
import { isOverStorage } from '../../sandbox/storage';
import { asVerifierTask } from '../../task/task';
import type { Canaries } from '../canary';
import type { PhaseContext } from '../context';
import { MAIN, makeWayFor, taskIn } from '../sandboxes';
import type { PatchRef } from '../snapshot';
import { brokenBy, verifierRunSchema, type RunFindings } from './findings';
import { runOnPatch, type Judging } from './fresh';
import { OutOfRoom, Room } from './room';
import { outOfRoom, runOnce } from './run';
import { beginSpares, foundBySpare, type Lender } from './spare';
import { watchingWork } from './storage';
import { verifierLimitMs } from './verifier';

/** No sandbox has it. */
const NO_ROLE = '';

type Runs = [RunFindings, ...RunFindings[]];

function verdictOf(runs: Runs, { evidence, file }: Extract<Ruling, { status: 'scored' }>): Verdict {
  const last = runs.at(-1) ?? runs[0];
  const { reward, rewards } = last.readings.find((reading) => reading.file === file) ?? {};
  if (reward !== undefined && rewards)
    return { reward, rewards, timed_out: false, tests: last.tests, evidence };
  if (last.ended === 'broken')
    return zeroVerdict(`the sandbox broke: ${last.why}`, { broken: last.why, evidence });
  // The deadline may have stopped a second run, which says less than the first.
  const { ended, why } = runs.findLast((run) => run.ended !== 'deadline' && run.host.length === 0) ?? last;
  const flags = ended === 'exited' ? { verifier_broken: true } : { timed_out: true };
  return zeroVerdict(why, { ...flags, evidence: `${why} ${evidence ?? ''}` });
}

/** Without a `patch`, the work is in the agent's sandbox. */
export async function verify(
  context: PhaseContext,
  { canaries, lend }: { canaries: Canaries; lend: Lender },
  { name, limits, patch, earlier = [], upcoming = [] }: Omit<Judging, 'patch'> & { patch?: PatchRef },
): Promise<Verdict> {
  // No reward may depend on them.
  await beginSpares(context, upcoming, limits, lend).catch(() => undefined);
  const room = new Room(context);
  const isReused = !patch && !asVerifierTask(taskIn(context, MAIN));
  let pending: Promise<Canary> | undefined;
  const askCanary = (): Promise<Canary> =>
    (pending ??= canaries.run(context, room, { subject: 'verifier', name, limits }));

  const run = (round: number, since: number): Promise<RunFindings> =>
    context.markers.finding(`${name}-${round}`)(verifierRunSchema, async () => {
      const commandId = (label: string): string =>
        context.commandId(round === 0 ? label : `run ${round} ${label}`);
      const [own, work] = [
        { ...context, commandId, signal: room.signal },
        { name, limits, round, since },
      ];
      try {
        if (!patch) return await runOnce(own, { ...work, role: MAIN });
        const found = round === 0 ? await untilAborted(foundBySpare(context, name), own.signal) : undefined;
        return found ?? (await runOnPatch(own, [...earlier, patch], work));
      } catch (error) {
        if (room.leftMs > 0 || context.signal.aborted) throw error;
        return { version: 1 as const, ...outOfRoom(new OutOfRoom()), host: [], endedAt: Date.now() };
      } finally {
        // What a superseded attempt has seen must not be kept.
        context.assertCurrent();
      }
    });

  /** For `.catch`: a sandbox that outgrows its storage between two runs counts as the second. */
  const overflowed = (round: number, error: unknown): Promise<RunFindings> => {
    if (!isOverStorage(error)) throw error;
    return context.markers.finding(`${name}-${round}`)(verifierRunSchema, () =>
      Promise.resolve({ version: 1 as const, ...brokenBy(error), host: [], endedAt: Date.now() }),
    );
  };

  // A verifier that the deadline will stop leaves no time for a canary after it, so one runs beside its second half.
  if (room.leftMs < 2 * verifierLimitMs(context))
    room.after(room.leftMs / 2, () => void askCanary().catch(() => undefined));
  try {
    const runs: Runs = [await run(0, 0)];
    for (let canary: Canary | undefined; ;) {
      const last = runs.at(-1) ?? runs[0];
      // Its finding is kept by now, and whatever wrote would go on filling the host.
      if (last.ended === 'broken' && last.ownLimit === 'storage') await makeWayFor(context, NO_ROLE);
      const ruling = blame({ seen: 'verification', runs, canary, hasRoom: room.leftMs > 0, isReused });
      if (ruling.status === 'scored') return verdictOf(runs, ruling);
      if (ruling.status === 'failed') {
        const seen = last.ended === 'broken' ? `The sandbox broke: ${last.why}.` : last.why;
        throw new TrialError(ruling.kind, `${seen} ${ruling.evidence}`);
      }
      if (ruling.ask === 'canary')
        await watchingWork(context, askCanary()).then(
          (answer) => (canary = answer),
          async (error: unknown) => runs.push(await overflowed(runs.length, error)),
        );
      else {
        context.noteRetry({
          step: name,
          attempt: runs.length + 1,
          cause: clip(last.host.join('; ') || last.why, 300),
        });
        runs.push(await run(runs.length, last.endedAt));
      }
    }
  } finally {
    room.close();
    await pending?.catch(() => undefined);
  }
}
