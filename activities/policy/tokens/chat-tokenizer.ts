import type { ToolFormat } from '../../../core/request';
import type { Message } from '../../../core/trajectory';

/** A model's tokenizer and chat template, for a conversation that only ever grows. */
export interface ChatTokenizer {
  /** The ids that end a reply. */
  readonly stopIds: number[];
  /** How the template writes tool calls, if it is a way that we can parse. */
  readonly toolFormat: ToolFormat | undefined;
  /** The opening messages, up to where the model begins its reply. */
  prompt(messages: Message[], tools: object[] | undefined): number[];
  /**
   * What follows a reply, up to where the model begins its next: the rest of the reply's ending, then `observations`.
   * `sampled` stays as it is. No text in `observations` becomes a control token.
   */
  extension(sampled: number[], reply: Message, observations: Message[]): number[];
  /** A reply's text, without the stop token that ended it. Reasoning is in `<think>` tags, even if the prompt opened it or the model marks it otherwise. */
  decode(sampled: number[]): string;
}
