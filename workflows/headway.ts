import type { Exported, Unavailable } from '../activities/phases/snapshot';
import type { Resumption } from '../core/moves';
import type { AgentEnd, Verdict } from '../core/outcome';
import type { TrialSpec } from '../core/request';

/** How far a trial has come, which decides what a move must do again. */
export class Headway {
  /** The last task step whose agent has ended. */
  endedStep?: number;
  /** Those of the task's last step. */
  last: { end?: AgentEnd; patches?: Exported | Unavailable; verdict?: Verdict } = {};
  /** Only cleanup is left. */
  isOver = false;
  /** Where the latest move goes on. */
  resumption?: Resumption;

  /** Whether anything that is left needs the agent's sandbox. Credit and fresh verification work from the stored patches. */
  needsSandbox({ verify }: TrialSpec): boolean {
    const { patches, verdict } = this.last;
    return !(this.isOver || verdict !== undefined || (verify === 'fresh' && patches !== undefined));
  }

  resume(resumption: Resumption): void {
    this.resumption = resumption;
    // A sandbox that is restored is exported and verified anew.
    if (resumption.needsSandbox) this.last = {};
  }
}
