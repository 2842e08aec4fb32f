export const ERROR_KINDS = ['task', 'sandbox', 'policy_server', 'verifier', 'deadline', 'host_lost'] as const;
export type ErrorKind = (typeof ERROR_KINDS)[number];

export const LOSS_CAUSES = ['host_lost', 'sandbox_lost', 'drained'] as const;

/** Something the user gave us is wrong. The message names the cause and the remedy. */
export class InputError extends Error {
  override name = 'InputError';
}

/** The trial's host or sandbox was taken from it, through no doing of the policy's. With checkpoints, the trial moves. */
export interface Loss {
  cause: (typeof LOSS_CAUSES)[number];
  /** How many turns had been sampled, as far as that is known. */
  turns?: number | undefined;
}

/** A fault that is not the policy's doing and that another attempt would not mend. It ends the trial as `failed`. */
export class TrialError extends Error {
  override name = 'TrialError';
  readonly loss: Loss | undefined;

  constructor(
    readonly kind: ErrorKind,
    message: string,
    options?: ErrorOptions & { loss?: Loss | undefined },
  ) {
    super(message, options);
    this.loss = options?.loss;
  }
}

export function messageOf(error: unknown): string {
  // A refused connection to a name with several addresses is an AggregateError with no message of its own.
  const { message, errors } = (error ?? {}) as { message?: unknown; errors?: unknown[] };
  if (message === '' && errors?.length) return messageOf(errors[0]);
  return typeof message === 'string' ? message : String(error);
}

export function rootCause(error: unknown): unknown {
  return error instanceof Error && error.cause !== undefined ? rootCause(error.cause) : error;
}

export function codeOf(error: unknown): unknown {
  return (error as { code?: unknown } | null | undefined)?.code;
}

/** Shortens text that goes into a workflow history or a message. */
export function clip(text: string, maxLength = 2000): string {
  return text.length <= maxLength ? text : `${text.slice(0, maxLength)}…`;
}
