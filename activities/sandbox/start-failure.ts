/** A sandbox that breaks as it is made: is that the image's doing, or the host's? */
import { blame } from '../../core/blame';
import { TrialError } from '../../core/errors';
import type { Sandbox, SandboxBrokenError } from './sandbox';

const HOST_FAULT =
  /no space left on device|disk quota exceeded|cannot allocate memory|too many open files|input\/output error|HTTP code 50[234]\b|cannot connect to the docker daemon|failed to connect to the docker API|error during connect|error reading from server|code = Unavailable/i;

/** Whether an engine or a program says that the host let it down. Not to be asked of text that the policy could have written. */
export const namesHostFault = (said: string): boolean => HOST_FAULT.test(said);

/** What was wrong with the host of a sandbox in which the policy has not acted. Empty if it was well. */
export const hostFaults = (
  sandbox: Pick<Sandbox, 'hostTroubles'>,
  { detail }: SandboxBrokenError,
): string[] => [
  ...sandbox.hostTroubles(0),
  ...(namesHostFault(detail) ? ["the error is one of the host's"] : []),
];

/** `what` is what the sandbox was made from. */
export function startFailure(
  sandbox: Pick<Sandbox, 'hostTroubles'>,
  error: SandboxBrokenError,
  what: string,
): TrialError {
  const host = hostFaults(sandbox, error);
  const ruling = blame({ seen: 'sandbox_trouble', hasActed: false, host });
  const kind = ruling.status === 'failed' ? ruling.kind : 'task';
  return new TrialError(kind, `Cannot use ${what}: ${error.detail}. ${ruling.evidence ?? ''}`);
}
