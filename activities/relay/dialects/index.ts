import { chat } from './chat';
import { messages } from './messages';
import { responses } from './responses';

/** By the path under `/v1`. */
export const DIALECTS = new Map([
  ['/chat/completions', chat],
  ['/messages', messages],
  ['/responses', responses],
]);

export const HOLDS = Object.fromEntries([...DIALECTS].map(([path, { hold }]) => [path, hold]));
