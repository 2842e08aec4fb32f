/** Credit's verifications, run beside the graded one in slots that nobody wants. Whatever they do not settle is verified in turn. */
import { blame } from '../../../core/blame';
import type { Deadlines } from '../../../core/deadlines';
import { CpuWatch } from '../../../system/cpu';
import { asVerifierTask } from '../../task/task';
import type { PhaseContext } from '../context';
import { MAIN, makeWayFor, SPARE, taskIn } from '../sandboxes';
import { verifierRunSchema, type RunFindings } from './findings';
import { runOnPatch, type Upcoming } from './fresh';

/**
 * How long the CPUs may be full. Starting a few sandboxes fills a small machine for less than the first.
 * The second is for all of the verifier's run, and is no more than any test meets on a shared host.
 */
const FULL_MS = { onEnd: 3000, whileVerifying: 300 };

/** Lends the trial an idle slot, and gives what returns it. */
export type Lender = (purpose: string) => (() => void) | undefined;

/** It gives way to the graded run. So it is given up when it has had to for long, since a starved test may fail. */
async function runSpare(
  context: PhaseContext,
  place: string,
  { name, patch }: Upcoming,
  limits: Deadlines,
): Promise<RunFindings | undefined> {
  const starved = new AbortController();
  const cpus = new CpuWatch(FULL_MS.onEnd, () => starved.abort(new Error("The host's CPUs are busy")));
  const signal = AbortSignal.any([context.signal, starved.signal]);
  const work = { name, limits, round: 0, since: 0 };
  const run = await runOnPatch({ ...context, signal }, [patch], work, place).finally(() => cpus.stop());
  signal.throwIfAborted();
  const ruling = blame({ seen: 'verification', runs: [run], hasRoom: true });
  if (ruling.status !== 'scored' || !ruling.file) return undefined;
  // As in `blame`, a busy host can make tests fail, but not pass.
  const hasPassed = run.readings.some(({ file, reward = 0 }) => file === ruling.file && reward >= 1);
  return hasPassed || cpus.fullMsSince(run.endedAt - run.tookMs) <= FULL_MS.whileVerifying ? run : undefined;
}

/** It never waits for a slot, so it cannot deadlock. */
export async function beginSpares(
  context: PhaseContext,
  upcoming: Upcoming[],
  limits: Deadlines,
  lend: Lender,
): Promise<void> {
  const { runAhead } = context;
  if (upcoming.length === 0 || !runAhead) return;
  const task = taskIn(context, MAIN);
  for (const each of [task, asVerifierTask(task) ?? task])
    if (!(await context.provider.canYield?.(each))) return;
  for (const [index, judging] of upcoming.entries()) {
    const place = `${SPARE}${index}`;
    const giveBack = lend(place);
    if (!giveBack) return;
    runAhead(judging.name, async (ahead) => {
      try {
        return await runSpare(ahead, place, judging, limits);
      } finally {
        // If this fails the slot stays lent, until the trial's cleanup.
        await makeWayFor({ ...ahead, assertCurrent: () => undefined }, place);
        giveBack();
      }
    });
  }
}

/** What the verification of this name found beside the graded one, if it was run there and leaves no doubt. */
export async function foundBySpare(context: PhaseContext, name: string): Promise<RunFindings | undefined> {
  return verifierRunSchema.safeParse((await context.takeAhead(name))?.value).data;
}
