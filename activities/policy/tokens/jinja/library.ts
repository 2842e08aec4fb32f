/** The parts of @huggingface/jinja that we build on. Its own declarations of them do not resolve from CommonJS. */
import * as library from '@huggingface/jinja';

/** A value inside the interpreter. */
export interface Boxed {
  type: string;
  value: unknown;
  __bool__(): { value: boolean };
}

export interface Token {
  type: string;
  value: string;
}

export interface Node {
  type: string;
  value?: unknown;
  operand?: Node;
  filter?: Node;
  test?: Node;
  negate?: boolean;
  callee?: Node;
  args?: Node[];
  key?: Node;
  object?: Node;
  property?: Node;
  computed?: boolean;
  operator?: Token;
  left?: Node;
  right?: Node;
  iterable?: Node;
  lhs?: Node;
}

export interface Scope {
  set(name: string, value: unknown): Boxed;
}

export const { tokenize, parse, Environment, Interpreter, Template } = library as unknown as {
  tokenize: (source: string, options: object) => Token[];
  parse: (tokens: Token[]) => Node;
  Environment: new () => Scope;
  Interpreter: new () => { evaluate(node: Node | undefined, scope: Scope): Boxed };
  Template: new (source: string) => { render(variables: object): string };
};
