import type { Refusal } from '../../core/blame';
import type { StopReason } from '../../core/result';
import type { Message, Reply } from '../../core/trajectory';

export interface PolicyRequest {
  turn: number;
  messages: Message[];
  /** Those among `messages` that the policy sampled in this conversation. */
  replies: Reply[];
  tools: object[] | undefined;
  /** What is left of the trial's token budget. May be Infinity. */
  maxTokens: number;
  /** A worker that has since died may have sent this same request. */
  mayHaveBeenSent: boolean;
  /** It is no part of the one conversation that the endpoint records. */
  aside?: boolean | undefined;
  signal: AbortSignal;
  /**
   * Must be awaited before every call to the endpoint. It waits out a pause, throws if no call may be made, and gives the
   * agent's time left in ms, after the `spentMs` that this turn has used.
   */
  beforeCall(spentMs?: number): Promise<number>;
  /** Hears that a try has ended. */
  afterCall?(): void;
}

/** The request was not served. `refused` is what in its content is the cause, if anything is. */
export interface Refused {
  refused: Refusal['content'];
  /** What the endpoint answered, and the remedy. */
  said?: string;
}

/** The agent's time ended during a call. */
export interface Unanswered {
  silentMs: number;
  /** Probes the server. */
  endpointAnswers(): Promise<boolean>;
}

/** `elapsedMs` covers only the call that succeeded: an outage is not charged to the agent. A `stop` is nobody's fault. */
export type PolicyAnswer = { reply: Reply; elapsedMs: number } | { stop: StopReason } | Refused | Unanswered;

export interface Policy {
  /** For a token-in, token-out policy: a digest that differs if its tokenizer or chat template does. */
  tokenizerDigest?(): string;
  /** Whether the endpoint records one conversation, so that any other must be asked `aside`. */
  recordsOneConversation?(signal: AbortSignal): Promise<boolean>;
  /** Throws a TrialError of kind `policy_server` once retrying is of no use. */
  reply(request: PolicyRequest): Promise<PolicyAnswer>;
}
