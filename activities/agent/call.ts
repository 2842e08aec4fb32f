import type { Pauses } from '../../store/pauses';
import type { Policy, PolicyAnswer, PolicyRequest } from '../policy/policy';
import type { Attempt } from '../state/attempt';

/** What holds back each try at a call of the policy. */
export interface CallTerms {
  context: Pick<Attempt, 'countCall' | 'report' | 'assertCurrent'>;
  pauses: Pauses;
  /** The trial's, by which a pause finds it. */
  labels: Record<string, string>;
  /** Hears that a pause or an outage keeps the call waiting. */
  onHold?: (() => void) | undefined;
  /** Throws once the deadline has come, which does not stand still as the agent's clock does. */
  whilePaused(): unknown;
  ready?(): Promise<void>;
  /** The agent's time, less the `spentMs` that this turn has used. */
  timeLeftMs(spentMs: number): number;
}

/** One call of the policy, which waits out a pause, and which a pause can wait for. */
export function callPolicy(
  policy: Policy,
  request: Omit<PolicyRequest, 'beforeCall' | 'afterCall'>,
  terms: CallTerms,
): Promise<PolicyAnswer> {
  const [{ context, pauses, labels, onHold }, { turn }] = [terms, request];
  let [tries, counted] = [0, 0];
  const count = (calls: number): void => {
    context.countCall(calls - counted);
    counted = calls;
  };
  const beforeCall = async (spentMs = 0): Promise<number> => {
    if (tries++ > 0) onHold?.();
    // Before the look for a pause, so that one which waits for calls cannot miss this one.
    count(1);
    await pauses.waitOut(labels, () => {
      count(0);
      onHold?.();
      context.report({ turn, doing: 'paused' });
      context.assertCurrent();
      request.signal.throwIfAborted();
      terms.whilePaused();
    });
    count(1);
    context.report({ turn, doing: 'sampling' });
    await terms.ready?.();
    context.assertCurrent();
    return Math.max(terms.timeLeftMs(spentMs), 1);
  };
  return policy.reply({ ...request, beforeCall, afterCall: () => count(0) }).finally(() => count(0));
}
