import type { Gateway } from '../support/api';
import type { Injector } from './inject';
import type { Fault } from './plan';

/** Of all of a site's workers together. */
export const SLOTS = 6;

export interface Sandbox {
  id: string;
  trial: string;
  /** Its removal has been asked for, and is the platform's to finish. */
  isGoing?: boolean;
}

/** A deployment under test, with the faults that only its platform has. */
export interface Site extends Gateway {
  readonly tasksDir: string;
  /** The scripted policy, as the workers reach it. */
  readonly policyUrl: string;
  /** Ready processes that exited by themselves, and starts that failed. */
  readonly processes: { crashes: string[]; failedStarts: string[] };
  /** A fault that finds nothing to hit for this long means that the deployment is stuck. */
  readonly stuckMs: number;
  start(): Promise<void>;
  /** By the platform's own list, stopped ones included. */
  sandboxes(trial?: string): Promise<Sandbox[]>;
  /** False if the workflow is not running. Throws if Temporal does not answer. */
  terminate(id: string): Promise<boolean>;
  /** Resolves once the fault has landed and its target is running again. */
  inject(fault: Fault, injector: Injector): Promise<void>;
  /** Removes everything, after copying the logs to `evidenceDir`. Works however far `start` got. */
  close(evidenceDir?: string): Promise<void>;
}
