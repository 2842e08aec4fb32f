import type { ServerTimeouts, TimeoutOverrides } from './deadlines';
import type { InputsRef } from './inputs';

/** A task's content in the store. */
export interface PinnedTask {
  sha256: string;
  /** Where it was read, for messages and for `regrade`. */
  dir: string;
}

/** What trialflow's own front ends add to a request. It cannot be set over HTTP. */
export interface Origin {
  /** The submitting process's settings. Without them the worker's apply. */
  timeouts?: ServerTimeouts;
  /** The task's folder. Only the workers of `trialflow run` accept it. */
  task_dir?: string;
  /** Set if the submitter has the task, or the trial's group has pinned it. */
  pinned?: PinnedTask;
  /** Set if the request's inputs were too large to travel with it. */
  inputs?: InputsRef;
  /** The policy is a recorded script, kept in the store. */
  replay?: boolean;
  /** The group that the trial belongs to. */
  group?: string;
  /** The name of its `trialflow run`. */
  run?: string;
  /** When the client began to wait, if that was before the trial was submitted. */
  deadline_from?: number;
  /** Changes to the task's own limits, from the variables of Harbor's launch line. */
  task_timeouts?: TimeoutOverrides;
}
