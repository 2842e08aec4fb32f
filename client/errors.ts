import { InputError } from '../core/errors';

export class NotFoundError extends InputError {
  override name = 'NotFoundError';
}

/** The id is taken by another request. */
export class ConflictError extends InputError {
  override name = 'ConflictError';
}

/** A trial's host was asked, and did not answer in time. */
export class HostSilentError extends Error {}

/** A trial's host is up, and the set-up keeps this process from it. Asking again does not help. */
export class HostUnreachableError extends Error {}
