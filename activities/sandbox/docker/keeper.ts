/**
 * Process 1: it reaps orphans and exits at the time `expiry`, whereupon the engine removes the container.
 * The kernel gives process 1 only the signals that it handles, so it ignores all of them but SIGCHLD.
 */
export const keeperScript = (expiry: string): string =>
  `trap "" {1..16} {18..31} {34..64}; exec 9<> <(:); while printf -v now "%(%s)T" -1 && ((now < ${expiry})); do read -r -t 1 -u 9; done`;

/** The command of the agent's container. An image's ENTRYPOINT gets it as its arguments. */
export const keeperCommand = (expiresAt: number): string[] => [
  'bash',
  '-p',
  '-c',
  keeperScript('$0'),
  String(Math.ceil(expiresAt / 1000)),
];

const INTERPRETER = /(^|\/)((ba|da|a|k|z)?sh|python[\d.]*|node|ruby|perl|R)$/;

/** An ENTRYPOINT without the bare shell or interpreter that it ends in. That would take the keeper for a script, and exit. */
export function withoutInterpreter(words: string[]): string[] {
  const at = words.findLastIndex((word) => !word.startsWith('-'));
  // After `-c SCRIPT`, a word only names the script.
  const isBare =
    INTERPRETER.test(words[at] ?? '') && !/\s/.test(words[at] ?? '') && !/^-\w*c$/.test(words[at - 2] ?? '');
  return isBare ? withoutInterpreter(words.slice(0, at)) : words;
}
