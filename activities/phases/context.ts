import type { Entry } from '../../core/trajectory';
import type { Store } from '../../store/store';
import type { SandboxProvider, Wait } from '../sandbox/sandbox';
import type { Attempt } from '../state/attempt';
import type { Journal } from '../state/journal';
import type { LeaseData } from '../state/lease';
import type { Spool } from '../state/spool';

export type Terms = Omit<LeaseData, 'version' | 'trial' | 'run_id' | 'attempt' | 'temporal' | 'secret'>;

/** Work that was begun ahead of its phase. It has no `value` if it failed or was interrupted. */
export interface Ahead {
  value?: unknown;
}

/** What a phase is handed: its attempt, the terms on which the trial was admitted, and where its work goes. */
export interface PhaseContext extends Attempt, Terms {
  /** How many earlier attempts threw. */
  faults: number;
  store: Store;
  provider: SandboxProvider;
  /** Whether cleanup has begun. */
  isClosed: () => boolean;
  /** Shown as `progress.waiting`. */
  reportWait: (wait: Wait | undefined) => void;
  /** Begins work that outlives this phase, and ends with the trial's cleanup. Only a first attempt has it, so that the work begins once. */
  runAhead?: (name: string, work: (context: PhaseContext) => Promise<unknown>) => void;
  /** Waits for that work, and shows its progress as this phase's. Undefined if it was never begun. */
  takeAhead: (name: string) => Promise<Ahead | undefined>;
  spool: Spool;
  seedJournal: (entries: Entry[]) => Promise<void>;
  openJournal: () => Promise<Journal>;
  readJournal: () => Entry[];
}
