import { CancellationScope } from '@temporalio/workflow';
import type { Origin } from '../core/origin';
import type { TrialRequest } from '../core/request';
import type { TrialResult } from '../core/result';
import { assignCredit, upcomingFor } from './credit';
import { leaveHost } from './moves';
import { beginNextStep } from './task-steps';
import { TrialRun } from './trial-run';

/** One attempt by the policy at one task. It returns a result however it ends, and fails only on an invalid request. */
export async function trial(request: TrialRequest, origin: Origin = {}): Promise<TrialResult> {
  const run = await CancellationScope.nonCancellable(() => TrialRun.check(request, origin));
  do {
    try {
      await work(run);
    } catch (error) {
      run.noteFailure(error);
    }
  } while (await CancellationScope.nonCancellable(() => leaveHost(run)));
  return CancellationScope.nonCancellable(() => run.record());
}

/** The trial's stay in one slot. After a move, it skips the phases whose results still stand. */
async function work(run: TrialRun): Promise<void> {
  await run.acquireSlot();
  await run.createSandbox();
  await run.restoreCheckpoint();
  const { headway, spec, findings } = run;
  while (!headway.hasVerdict) {
    if (!headway.patches) await run.runAgent();
    headway.patches ??= await run.snapshot();
    await run.verify(headway.patches, upcomingFor(run, headway.patches));
    if (await beginNextStep(run)) headway.patches = undefined;
    else headway.hasVerdict = true;
  }
  if (spec.credit && headway.patches)
    findings.credit ??= await assignCredit(run, spec.credit, headway.patches);
}
