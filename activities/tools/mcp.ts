import { z } from 'zod';
import { clip, codeOf, messageOf, rootCause, TrialError } from '../../core/errors';
import { SandboxBrokenError } from '../sandbox/sandbox';
import type { McpConnection } from './mcp-connection';
import { TIMED_OUT, withoutDialect, type Arguments, type Call, type Tool, type ToolReply } from './tool';

/** The call's signal is the limit, not the SDK's own timer. */
const NO_TIMEOUT_MS = 2 ** 31 - 1;

const partSchema = z.object({
  type: z.string(),
  text: z.string().optional(),
  resource: z.object({ text: z.string().optional() }).optional(),
});
const resultSchema = z.object({
  content: z.array(partSchema).default([]),
  structuredContent: z.unknown().optional(),
  isError: z.boolean().optional(),
});

function replyFrom(result: unknown): ToolReply {
  const { content, structuredContent, isError } = resultSchema.parse(result);
  const parts = content.map((part) => part.text ?? part.resource?.text ?? `[${part.type} left out]`);
  if (parts.length === 0) parts.push(structuredContent ? JSON.stringify(structuredContent) : '(no output)');
  return { text: `${isError ? 'Error: ' : ''}${parts.join('\n')}` };
}

async function ask(connection: McpConnection, name: string, args: Arguments, call: Call): Promise<ToolReply> {
  const { CallToolResultSchema, McpError } = await import('@modelcontextprotocol/sdk/types.js');
  const { brokenStreams } = connection;
  try {
    // `callTool` would report a server's malformed output as if the arguments were at fault.
    const request = { method: 'tools/call', params: { name, arguments: args } } as const;
    const options = { signal: call.signal, timeout: NO_TIMEOUT_MS };
    return replyFrom(await connection.client.request(request, CallToolResultSchema, options));
  } catch (error) {
    if (!call.isOverdue()) call.signal.throwIfAborted();
    // The SDK gives a lost connection the same form as a server's own error. Only a living server's counts.
    if (await connection.isAlive()) {
      if (call.isOverdue() && connection.brokenStreams === brokenStreams) return TIMED_OUT;
      if (!call.isOverdue() && error instanceof McpError) return { text: `Error: ${error.message}` };
    }
    throw error;
  }
}

/** The server checks the arguments. */
export async function mcpTool(
  connect: () => Promise<McpConnection>,
  name: string,
  repeatable: boolean,
  /** Whether the policy's commands could be why the server fails. */
  isInReach: () => boolean = () => false,
): Promise<Tool> {
  const connection = await connect();
  const listed = connection.tools.find((tool) => tool.name === name);
  if (!listed) {
    const names = connection.tools.map((tool) => tool.name).join(', ');
    throw new Error(`the ${connection.name} has no tool "${name}"; its tools are: ${names}`);
  }
  return {
    signature: { description: listed.description ?? '', parameters: withoutDialect(listed.inputSchema) },
    async call(args, call) {
      if (!repeatable) call.commit();
      try {
        return await ask(connection, name, args, call).catch(async (error: unknown) => {
          // A restarted HTTP server does not know our session, and has run nothing. One in the sandbox gets no later try.
          if (codeOf(error) !== 404 && !(isInReach() && repeatable && !call.signal.aborted)) throw error;
          return ask(await connect(), name, args, call);
        });
      } catch (error) {
        if (error instanceof TrialError) throw error;
        const cause = clip(messageOf(rootCause(error)), 300);
        const message = `The ${connection.name} left a call of ${name} unanswered, so its outcome is unknown: ${cause}`;
        if (isInReach())
          throw new SandboxBrokenError(`the ${connection.name} left a call of ${name} unanswered`, true);
        // The phase is tried again after a plain error.
        throw repeatable ? new Error(message, { cause: error }) : new TrialError('sandbox', message);
      }
    },
  };
}
