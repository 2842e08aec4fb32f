import type { PolicySpec } from '../../../core/request';

export interface GenerationRequest {
  spec: PolicySpec;
  /** The caller's sampling settings, without any limit on length. */
  sampling: Record<string, unknown>;
  ids: number[];
  maxTokens: number;
  stopIds: number[];
  /** New for each request, and of a fixed width, because SGLang aborts by prefix. */
  requestId: string;
  /** The rows of routed experts that are held already. */
  heldRows: number;
  /** From the engine's description. */
  adapter?: string | undefined;
}

export interface Generation {
  ids: number[];
  /** Null where the engine gave none. */
  logprobs: (number | null)[];
  finish: 'stop' | 'length' | 'abort';
  /** The weights from each position in `ids` on, if the engine says. */
  versions: { start: number; version: string }[];
  routing?: Int16Array;
}

/** What a server says of a model name. Any of it may be hidden. */
export interface Description {
  contextLength?: number | undefined;
  /** The LoRA that the name stands for. */
  adapter?: string | undefined;
  /** The refusal which shows that `adapter` was a wrong guess, and that the base model is meant. */
  isLabelIf?: RegExp;
}

/** How one kind of server is asked for tokens. */
export interface Engine {
  /** Under the server's root, which is the base URL without its `/v1`. */
  path: string;
  /** Whether it samples the base model whatever `policy.model` says. */
  ignoresModel?: boolean;
  /** Never throws. `get` gives the JSON at a path under the root: null if there is none, undefined if the server did not answer. */
  describe(get: (path: string) => Promise<unknown>, model: string): Promise<Description>;
  body(request: GenerationRequest): object;
  /** Throws if this is not a generation. */
  read(body: unknown, request: GenerationRequest): Generation;
}

/** Engines write a logprob that they could not compute as null, or as a floor of −9999. */
export const usableLogprob = (logprob: number | null | undefined): number | null =>
  typeof logprob === 'number' && logprob > -9999 ? logprob : null;

/** The ids that end a reply, with any that the caller has added. */
export function allStopIds({ sampling, stopIds }: GenerationRequest): unknown[] {
  return [
    ...new Set([
      ...stopIds,
      ...(Array.isArray(sampling.stop_token_ids) ? (sampling.stop_token_ids as unknown[]) : []),
    ]),
  ];
}
