import { ActivityFailure, ApplicationFailure, TimeoutFailure } from '@temporalio/workflow';
import { ERROR_KINDS, LOSS_CAUSES, TrialError } from '../core/errors';
import type { Progress } from '../core/result';

/** A turn whose command is running has been sampled. */
const turnsIn = (beat: Partial<Progress> | undefined): number =>
  (beat?.turn ?? 0) + Number(beat?.command !== undefined);

/** The error of a phase that failed, or never answered. Anything but a phase's failure is a cancel or a bug, and is thrown on. */
export function faultOf(
  error: unknown,
  phase: { name: string; host?: string; graceMs: number; waitedMs: number },
): TrialError {
  if (!(error instanceof ActivityFailure)) throw error;
  const { cause } = error;
  if (cause instanceof ApplicationFailure && cause.nonRetryable) {
    const kind = ERROR_KINDS.find((known) => known === cause.type) ?? 'sandbox';
    const lost = LOSS_CAUSES.find((known) => known === (cause.details?.[0] ?? kind));
    return new TrialError(kind, cause.message, { loss: lost && { cause: lost } });
  }
  if (!(cause instanceof TimeoutFailure || cause instanceof ApplicationFailure)) throw error;

  // Temporal shortens the wait for a host to the phase's own limit, and reports either as the same timeout.
  if (
    cause instanceof TimeoutFailure &&
    cause.timeoutType === 'SCHEDULE_TO_START' &&
    phase.host &&
    phase.waitedMs >= phase.graceMs
  )
    return new TrialError(
      'host_lost',
      `Host ${phase.host} had no worker for ${phase.graceMs / 1000} s, at the phase "${phase.name}".`,
      {
        loss: {
          cause: 'host_lost',
          turns: turnsIn(cause.lastHeartbeatDetails as Partial<Progress> | undefined),
        },
      },
    );
  return new TrialError(
    'deadline',
    `The trial's deadline came during the phase "${phase.name}". Raise the client's timeout, or queue fewer trials.`,
  );
}
