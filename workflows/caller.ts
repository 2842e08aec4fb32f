import { condition, continueAsNew, setHandler, workflowInfo } from '@temporalio/workflow';
import { CALLER_LABEL, STILL_WAITING } from '../core/names';
import { bookkeeping } from './bookkeeping';

/**
 * Stands for a gateway that holds `/run` calls open. Nobody can collect those trials once it has died,
 * so when its signals stop for `graceMs` they are cancelled.
 */
export async function caller(graceMs: number): Promise<void> {
  let heard = false;
  setHandler(STILL_WAITING, () => void (heard = true));
  // Two waits, so that when Temporal itself was down for the first, the gateway still gets the second.
  while ((await condition(() => heard, graceMs / 2)) || (await condition(() => heard, graceMs / 2))) {
    heard = false;
    if (workflowInfo().continueAsNewSuggested) await continueAsNew<typeof caller>(graceMs);
  }
  await bookkeeping('Cancel the trials that nobody is waiting for', (worker) =>
    worker.cancelLabelled({ [CALLER_LABEL]: workflowInfo().workflowId }),
  );
}
