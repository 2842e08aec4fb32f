import type { Entry } from '../../core/trajectory';
import type { Store } from '../../store/store';
import type { SandboxProvider, Wait } from '../sandbox/sandbox';
import type { Attempt } from '../state/attempt';
import type { Journal } from '../state/journal';
import type { LeaseData } from '../state/lease';
import type { Spool } from '../state/spool';

export type Terms = Omit<LeaseData, 'version' | 'trial' | 'run_id' | 'attempt' | 'temporal' | 'secret'>;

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
  spool: Spool;
  seedJournal: (entries: Entry[]) => Promise<void>;
  openJournal: () => Promise<Journal>;
  readJournal: () => Entry[];
}
