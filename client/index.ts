export {
  CommandTimeoutError,
  LocalEnvironment,
  type LocalEnvironmentConfig,
} from '../activities/sandbox/local/environment';
export { InputError } from '../core/errors';
export type { GroupRequest, GroupResult } from '../core/group';
export { SandboxError } from '../core/orders';
export type { TrialRequest } from '../core/request';
export type { Checkpoints, Credit, PendingTrial, Trial, TrialResult } from '../core/result';
export type { Tokens } from '../core/tokens';
export { messagesOf, type Trajectory } from '../core/trajectory';
export {
  connect,
  type ConnectOptions,
  type ForkRequest,
  type RunOptions,
  type TrialflowClient,
} from './client';
export { ConflictError, NotFoundError } from './errors';
export type { TrialFilter } from './listing';
export type { Sandbox } from './sandbox';
