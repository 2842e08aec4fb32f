/** What the agents that have a policy do alike in a turn. */
import type { TrialSpec } from '../../core/request';
import type { Message, Reply } from '../../core/trajectory';
import type { Policy, PolicyRequest } from '../policy/policy';
import { Stop, type Session } from './session';

/** What an agent shows its policy first. */
export type Opening = Pick<PolicyRequest, 'messages' | 'tools'>;

/** Tokens that the next reply may use, as far as the endpoint's own counts tell. */
export function tokensLeft(
  replies: Reply[],
  { response_length = Infinity, max_seq_len = Infinity }: TrialSpec['limits'],
): number {
  const prompt = replies[0]?.usage?.prompt_tokens ?? 0;
  const latest = replies.at(-1)?.usage;
  const total = latest ? latest.prompt_tokens + latest.completion_tokens : prompt;
  return Math.min(response_length - (total - prompt), max_seq_len - total);
}

/** Stops the loop if no tokens are left. */
export async function nextReply(
  session: Session,
  policy: Policy,
  spec: TrialSpec,
  tools: object[] | undefined,
): Promise<Reply> {
  const maxTokens = tokensLeft(session.replies, spec.limits);
  if (maxTokens <= 0) throw new Stop('response_length');
  return session.ask(policy, { tools, maxTokens });
}

export const answerTo = ({ callId }: { callId?: string }, content: string): Message =>
  callId === undefined ? { role: 'user', content } : { role: 'tool', tool_call_id: callId, content };
