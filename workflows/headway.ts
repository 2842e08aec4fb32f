import type { Exported, Unavailable } from '../activities/phases/snapshot';
import type { Resumption } from '../core/moves';
import type { TrialSpec } from '../core/request';

/** How far a trial has come, which decides what a move must do again. */
export class Headway {
  /** The last task step whose agent has ended. */
  endedStep?: number;
  /** The work of the task step under way, or of the last. */
  patches?: Exported | Unavailable | undefined;
  /** No step is left. */
  hasVerdict = false;
  /** Where the latest move goes on. */
  resumption?: Resumption;

  /** Whether anything that is left needs the agent's sandbox. Credit and fresh verification work from the stored patches. */
  needsSandbox({ verify }: TrialSpec): boolean {
    return !this.hasVerdict && !(verify === 'fresh' && this.patches);
  }

  resume(resumption: Resumption): void {
    this.resumption = resumption;
    // A sandbox that is restored is exported anew.
    if (resumption.needsSandbox) this.patches = undefined;
  }
}
