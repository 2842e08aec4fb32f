/** Conversations for supervised training, in the form that TRL's `SFTTrainer` loads. */
import { callsIn } from '../../activities/agent/actions';
import { firstOwnTurn } from '../../core/checkpoints';
import { messagesAlong, sequencesIn } from '../../core/sequences';
import {
  entriesOf,
  messagesOf,
  reasoningOf,
  textOf,
  type Message,
  type Trajectory,
} from '../../core/trajectory';

/** Chat templates want a call's arguments as an object, and nothing that only an endpoint knows. */
function plainMessage(message: Message): object {
  const tool_calls = callsIn(message).map(({ callId, name, args }) => ({
    id: callId,
    type: 'function',
    function: { name, arguments: typeof args?.value === 'object' ? (args.value ?? {}) : {} },
  }));
  return {
    role: message.role,
    content: textOf(message),
    reasoning_content: reasoningOf(message),
    tool_calls: tool_calls.length > 0 ? tool_calls : undefined,
    tool_call_id: message.tool_call_id,
  };
}

/** Of a program, its main conversation. Null without a reply of its own. */
export function sftOf({
  entries,
  tools = [],
  fork_of,
}: Trajectory): { messages: object[]; tools: object[] } | null {
  const main = sequencesIn(entries).find(({ kind }) => kind === 'main');
  const firstOwn = firstOwnTurn({ fork_of });
  const replies = entriesOf(entries, 'reply');
  const inherited = new Set(replies.flatMap(({ turn, data }) => (turn < firstOwn ? data.message : [])));
  if (!main || inherited.size === replies.length) return null;
  const path = [...main.inherited, ...main.own];
  const opening = path[0]?.request;
  const messages = opening ? messagesAlong(path) : messagesOf(entries);
  const upToLastReply = messages.slice(0, messages.findLastIndex(({ role }) => role === 'assistant') + 1);
  // OpenAI's mark for a reply that is only context.
  const weighted = (message: Message): object => ({
    ...plainMessage(message),
    ...(inherited.has(message) && { weight: 0 }),
  });
  return { messages: upToLastReply.map(weighted), tools: opening?.tools ?? tools };
}
