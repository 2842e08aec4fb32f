import { TrialError } from '../../../core/errors';
import type { PhaseContext } from '../context';

const NEW_SANDBOXES = 2;

/** For `.catch`, where the work is in the store: a sandbox that is lost, or does not come up, is then worth another. */
export function retriedInNewSandbox({ faults }: PhaseContext): (error: unknown) => never {
  return (error) => {
    if (error instanceof TrialError && error.kind !== 'task' && faults < NEW_SANDBOXES)
      throw new Error(error.message, { cause: error });
    throw error;
  };
}

/** Ends a sandbox's role. A retry after a crash finds the same sandbox again. One after a fault, or another round, gets a new one. */
export const trySuffix = ({ faults }: PhaseContext, round: number): string =>
  `try${faults}${round > 0 ? `run${round}` : ''}`;
