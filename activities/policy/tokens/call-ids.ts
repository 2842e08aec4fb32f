/** The ids of calls, as a chat template is given them. */
import { z } from 'zod';
import type { Message } from '../../../core/trajectory';
import type { Call } from './tool-syntaxes';

const callsSchema = z.array(
  z.looseObject({
    id: z.string().default(''),
    function: z.looseObject({ name: z.string(), arguments: z.unknown() }),
  }),
);

export const callsOf = (message: Message): z.output<typeof callsSchema> | undefined =>
  callsSchema.safeParse(message.tool_calls).data;

/**
 * Kimi K2 names a call by its id, as in `functions.bash:3`, and reads that id above the result. So ours give way to those
 * that it `sampled`, or to ones numbered as it would have.
 */
export function withKimiIds(messages: Message[], sampled: Call[]): Message[] {
  const ids = new Map<unknown, string>();
  let count = 0;
  return messages.map((message) => {
    const tool_calls = callsOf(message)?.map((call) => {
      const id = sampled[count]?.id ?? `functions.${call.function.name}:${count}`;
      count++;
      ids.set(call.id, id);
      return { ...call, id };
    });
    const tool_call_id = ids.get(message.tool_call_id);
    return { ...message, ...(tool_calls && { tool_calls }), ...(tool_call_id && { tool_call_id }) };
  });
}
