import type { Progress, Retry } from '../../core/result';
import type { Reply } from '../../core/trajectory';
import type { Caller } from '../sandbox/housekeeping/housekeep';
import type { Markers } from './markers';

/** One of Temporal's attempts at a phase, as the code that does the work sees it. */
export interface Attempt extends Caller {
  trialId: string;
  /** Which of the task's steps is being worked on. */
  taskStep: number;
  markers: Markers;
  /** Waits until Temporal is known to want this work, which a terminated trial never is. */
  wanted: () => Promise<void>;
  /** Shown as the trial's `progress`. */
  report: (progress: Pick<Progress, 'doing' | 'turn' | 'command'>) => void;
  /** As a call of the policy begins and ends, so that a pause can wait for it. */
  countCall: (change: number) => void;
  noteReply: (usage: Reply['usage'], elapsedMs: number) => void;
  noteRetry: (retry: Retry) => void;
}
